"""The settings of TD3."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from distreplay.agents.settings import ActorCriticSettings
from distreplay.core.applies import Needs, Unless
from distreplay.core.schedule import Schedule
from distreplay.core.validation import number


@dataclass(frozen=True, kw_only=True)
class TD3Settings(ActorCriticSettings):
    default_epsilon: ClassVar[float] = 0.4

    name: Literal["td3"] = "td3"
    lr: float | Schedule = 1e-3
    actor_every: int = 2
    target_every: int = 2
    explore_noise: Annotated[float, Needs.NEW_STEPS] = 0.1  # the deviation of acting noise, where actions span -1..1
    # the deviation of the noise on the target's action
    target_noise: Annotated[float, Unless("target_noise_clip", 0)] = 0.2
    target_noise_clip: Annotated[float, Unless("target_noise", 0)] = 0.5  # the largest size of that noise
    behaviour_cloning: float | None = None  # TD3+BC's α, usually 2.5: lower keeps closer to the data

    def __post_init__(self) -> None:
        super().__post_init__()
        number("behaviour_cloning", self.behaviour_cloning, least=0, optional=True)
        for name in ("explore_noise", "target_noise", "target_noise_clip"):
            number(name, getattr(self, name), least=0)
