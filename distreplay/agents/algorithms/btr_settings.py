"""The settings of Beyond The Rainbow."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from distreplay.agents.networks.settings import COSINES, MAX_QUANTILES, MLPShape, ResidualEncoderSettings, TorsoName
from distreplay.agents.settings import AgentSettings
from distreplay.core.actions import ActionParts
from distreplay.core.applies import Needs
from distreplay.core.errors import InputError
from distreplay.core.schedule import Schedule
from distreplay.core.validation import number, whole


@dataclass(frozen=True, kw_only=True)
class BTRSettings(AgentSettings):
    """The last of `hidden` is the width of the two noisy streams. Any before it are a torso that they share."""

    action_kind: ClassVar[str] = "discrete"

    name: Literal["btr"] = "btr"
    lr: float | Schedule = 1e-4
    adam_eps: float = 2e-5
    torso: Annotated[TorsoName, Needs.BTR_TORSO] = "mlp"
    hidden: tuple[int, ...] = (512,)
    tau: float | Schedule = 1.0
    target_every: int = 500
    grad_clip: float | None = 10.0
    encoder: ResidualEncoderSettings = field(default_factory=ResidualEncoderSettings)
    quantiles: int = 8  # levels that each pass draws for each state, up to 1,024
    noise: float = 0.5  # σ₀: the noisy layers' deviations start at this over √inputs
    munchausen: float = 0.9  # the weight of the bonus T·log π(a|s), which is clipped at -1; 0 leaves it out
    softmax_temperature: float = 0.03  # T of the policy softmax(Q / T) in the target

    def __post_init__(self) -> None:
        super().__post_init__()
        least = 3 if self.torso == "residual" else 1
        if len(self.hidden) < least:
            raise InputError(
                f"hidden must have at least {least} for btr with the {self.torso} torso, not {list(self.hidden)}. "
                "The last is the width of its two streams, and the one before is the torso's output."
            )
        whole("quantiles", self.quantiles, most=MAX_QUANTILES)
        number("noise", self.noise, least=0)
        number("munchausen", self.munchausen, least=0, most=1)
        number("softmax_temperature", self.softmax_temperature, above=0)

    @property
    def loss_terms(self) -> int:
        return self.quantiles**2

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        *shared, width, stream = features, *self.hidden
        torso = [MLPShape((*shared, width), torso=self.torso)] if shared else []
        streams = (MLPShape((width, stream, n), noisy=True, rows=self.quantiles) for n in (1, action.choices))
        return [*torso, MLPShape((COSINES, width), rows=self.quantiles), *streams]
