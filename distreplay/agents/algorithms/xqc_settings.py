"""The settings of XQC."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from distreplay.agents.algorithms.sac_settings import SoftSettings
from distreplay.agents.batch_specs import BatchSpec, OfSteps
from distreplay.agents.networks.settings import MAX_COPIES, TorsoName
from distreplay.core.applies import Needs, Unless
from distreplay.core.errors import InputError
from distreplay.core.schedule import Schedule
from distreplay.core.validation import number, one_of, whole
from distreplay.replay.spec import MAIN

MAX_DEVIATION = 0.4  # normal noise of 0.48 has the entropy of uniform actions, which is the most that there can be


@dataclass(frozen=True, kw_only=True)
class XQCSettings(SoftSettings):
    entropy_per_dimension: ClassVar[float] = -0.5

    name: Literal["xqc"] = "xqc"
    torso: TorsoName = "batch_norm"
    actor_every: int = 3
    temperature: float = 0.01
    atoms: int = 101  # that each critic spreads its probability over, from 2 to 4,096
    value_limit: float = 5.0  # the atoms span minus this to this, in scaled rewards
    # Divide rewards by the returns' deviation; by more, if the largest return would pass value_limit; or by a number.
    reward_scale: Literal["deviation", "bounded"] | float = "bounded"
    weight_norm: bool = True  # after each step, scale the weights into each unit back to length 1
    log_std: Literal["clip", "tanh"] = "clip"  # how the policy's log deviation is kept within -10..2
    # In place of target_entropy: that of normal noise this wide, up to 0.4. The actor starts so, at mid-range.
    target_deviation: float | Schedule | None = None
    # the actor's batch statistics are of obs and next_obs together
    joint_actor_batch: Annotated[bool, Unless("torso", "mlp", "layer_norm")] = False
    # exploration holds its noise for k steps, with P(k) ∝ 1/k² up to this; at most 4,096
    noise_repeat: Annotated[int, Needs.WORKERS] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("atoms", self.atoms, least=2, most=MAX_COPIES)
        number("value_limit", self.value_limit, above=0)
        if isinstance(self.reward_scale, str):
            one_of("reward_scale", self.reward_scale, "deviation", "bounded")
        else:
            number("reward_scale", self.reward_scale, above=0)
        one_of("log_std", self.log_std, "clip", "tanh")
        whole("noise_repeat", self.noise_repeat, most=MAX_COPIES)
        if (deviation := self.target_deviation) is not None:
            for end in (deviation.start, deviation.end) if isinstance(deviation, Schedule) else (deviation,):
                number("target_deviation", end, above=0, most=MAX_DEVIATION)
            if self.target_entropy is not None:
                raise InputError("target_deviation takes the place of target_entropy. Set only one of them.")

    @property
    def scales_actor_output(self) -> bool:
        """Whether the actor's last layer is kept at length 1. One that starts at zero cannot be."""
        return self.weight_norm and self.target_deviation is None

    @property
    def measures_returns(self) -> bool:
        return isinstance(self.reward_scale, str)

    @property
    def batch_specs(self) -> dict[str, BatchSpec]:
        return {MAIN: OfSteps(running_return=self.measures_returns)}

    @property
    def critic_outputs(self) -> int:
        return self.atoms

    @property
    def views(self) -> int:
        return 2
