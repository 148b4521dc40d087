"""The settings of SAC."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from distreplay.agents.batch_specs import BatchSpec, OfSteps
from distreplay.agents.networks.settings import MLPShape, check_widths
from distreplay.agents.settings import ActorCriticSettings
from distreplay.core.actions import ActionParts
from distreplay.core.applies import Needs, Unless
from distreplay.core.errors import CannotCombine
from distreplay.core.schedule import Schedule, check_rate
from distreplay.core.spaces import Space
from distreplay.core.validation import number


@dataclass(frozen=True, kw_only=True)
class SoftSettings(ActorCriticSettings):
    """The settings shared by SAC and the agents built on it."""

    actor_outputs: ClassVar[int] = 2  # a mean and a log deviation
    entropy_per_dimension: ClassVar[float] = -1.0  # the default target

    temperature: float = 1.0  # the weight of entropy at the start
    temperature_lr: float | Schedule | None = None  # None: lr; 0 holds the temperature fixed
    # None: minus the number of action dimensions, and in xqc half of that
    target_entropy: Annotated[float | None, Unless("temperature_lr", 0), Needs.CONTINUOUS] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        number("temperature", self.temperature, above=0)
        check_rate("temperature_lr", self.temperature_lr, least=0, optional=True)
        number("target_entropy", self.target_entropy, optional=True)


@dataclass(frozen=True, kw_only=True)
class MixedSettings(SoftSettings):
    """The settings shared by the forms of SAC that take actions of any kind."""

    action_kind: ClassVar[str] = "any"

    # the entropy to keep in discrete choices, as a share of the most that they could have
    choice_entropy: Annotated[float, Needs.CHOICES] = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        number("choice_entropy", self.choice_entropy, above=0, below=1)


@dataclass(frozen=True, kw_only=True)
class SelfImitationSettings:
    """Self-imitation learns from an auxiliary batch of steps whose return was better than the critic expects."""

    actor_weight: float = 1.0  # of the loss -log π(a|s)·A
    critic_weight: float = 0.1  # of the loss ½A²

    def __post_init__(self) -> None:
        number("actor_weight", self.actor_weight, least=0)
        number("critic_weight", self.critic_weight, least=0)


@dataclass(frozen=True, kw_only=True)
class PriorSettings:
    """Exploring with a state-free action prior."""

    path: Path  # the file that `distreplay fit-prior` wrote
    mixing: float = 0.95  # λ at the start: the chance that an exploring action is the prior's
    lr: float | Schedule = 3e-5  # of the network that gives λ(s); 0 holds λ fixed
    # that network's hidden layers, with the limits of agent.hidden
    hidden: Annotated[tuple[int, ...], Unless("lr", 0)] = (64, 64)

    def __post_init__(self) -> None:
        number("mixing", self.mixing, above=0, below=1)
        check_rate("lr", self.lr, least=0)
        check_widths("hidden", self.hidden)


@dataclass(frozen=True, kw_only=True)
class SACSettings(MixedSettings):
    name: Literal["sac"] = "sac"
    self_imitation: SelfImitationSettings | None = None  # None: off
    prior: Annotated[PriorSettings | None, Needs.WORKERS] = None  # None: explore with the policy alone

    @property
    def batch_specs(self) -> dict[str, BatchSpec]:
        if self.self_imitation is None:
            return super().batch_specs
        return {**super().batch_specs, "self_imitation": OfSteps(own_priority=True, return_to_go=True)}

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        mixing = [MLPShape((features, *self.prior.hidden, 1))] if self.prior else []
        return super().mlp_shapes(features, action, critic_only) + mixing

    def _check_action(self, action: Space) -> None:
        super()._check_action(action)
        for name in ("self_imitation", "prior"):
            if getattr(self, name) and action.tree["kind"] != "box":
                raise CannotCombine(f"agent.{name} needs one Box, but the env's action is {action}. Remove it.")
