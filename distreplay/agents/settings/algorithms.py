"""The settings of each algorithm."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from distreplay.agents.augment.spec import AugmentSettings, Step
from distreplay.agents.preprocessing.images import IMAGE_RULE, find_images
from distreplay.agents.settings.common import AgentSettings, AuxBatchSpec, NatureEncoderSettings
from distreplay.checks import number, whole
from distreplay.errors import InputError
from distreplay.imports import is_import_path
from distreplay.spaces import Space

# Some envs write "unbounded" as the largest value of their dtype.
LARGEST_BOUND = 1e18


@dataclass(frozen=True, kw_only=True)
class DQNSettings(AgentSettings):
    default_epsilon: ClassVar[float] = 0.4
    structural: ClassVar[tuple[str, ...]] = (*AgentSettings.structural, "dueling")

    name: Literal["dqn"] = "dqn"
    encoder: NatureEncoderSettings = field(default_factory=NatureEncoderSettings)
    double: bool = True  # the online network picks the next action, and the target network values it
    dueling: bool = True  # learn Q as a state's value plus each action's advantage
    huber: bool = True  # the loss is linear beyond an error of 1; False: squared

    def _check_action(self, action: Space) -> None:
        self._refuse_action(action, "discrete")


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(AgentSettings):
    """What the agents with a tanh-squashed actor have."""

    structural: ClassVar[tuple[str, ...]] = (*AgentSettings.structural, "critics")

    critics: int = 2  # Q networks; the target takes the least of them
    actor_lr: float | None = None  # None: lr
    actor_every: int = 1  # critic updates for each update of the actor

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("critics", self.critics)
        whole("actor_every", self.actor_every)
        if self.actor_lr is not None:
            number("actor_lr", self.actor_lr, above=0)

    def _check_action(self, action: Space) -> None:
        self._refuse_action(action, "box")
        leaf = action.leaves[action.root]
        if not (np.abs([leaf.low, leaf.high]) < LARGEST_BOUND).all():
            raise InputError(
                f"agent.name is {self.name}, which squashes actions into their bounds, but the env's run "
                f"from {leaf.low.min():g} to {leaf.high.max():g}. Give its action Box finite bounds."
            )


@dataclass(frozen=True, kw_only=True)
class TD3Settings(ActorCriticSettings):
    default_epsilon: ClassVar[float] = 0.4

    name: Literal["td3"] = "td3"
    lr: float = 1e-3
    actor_every: int = 2
    target_every: int = 2
    explore_noise: float = 0.1  # the deviation of acting noise, where actions span -1..1
    target_noise: float = 0.2  # the deviation of the noise on the target's action
    target_noise_clip: float = 0.5  # the largest size of that noise
    behaviour_cloning: float | None = None  # TD3+BC's α, usually 2.5: lower keeps closer to the data

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.behaviour_cloning is not None:
            number("behaviour_cloning", self.behaviour_cloning, least=0)
        for name in ("explore_noise", "target_noise", "target_noise_clip"):
            number(name, getattr(self, name), least=0)


@dataclass(frozen=True, kw_only=True)
class SoftSettings(ActorCriticSettings):
    """What SAC and the agents built on it have."""

    temperature: float = 1.0  # the weight of entropy at the start
    temperature_lr: float | None = None  # None: lr; 0 holds the temperature fixed
    target_entropy: float | None = None  # None: minus the number of action dimensions

    def __post_init__(self) -> None:
        super().__post_init__()
        number("temperature", self.temperature, above=0)
        if self.temperature_lr is not None:
            number("temperature_lr", self.temperature_lr, least=0)
        if self.target_entropy is not None:
            number("target_entropy", self.target_entropy)


@dataclass(frozen=True, kw_only=True)
class SelfImitationSettings:
    """Learning from a second batch: steps whose return was better than the critic expects."""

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
    lr: float = 3e-5  # of the network that gives λ(s); 0 holds λ fixed
    hidden: tuple[int, ...] = (64, 64)  # that network's hidden layers

    def __post_init__(self) -> None:
        number("mixing", self.mixing, above=0, below=1)
        number("lr", self.lr, least=0)
        whole("hidden", *self.hidden)


@dataclass(frozen=True, kw_only=True)
class SACSettings(SoftSettings):
    name: Literal["sac"] = "sac"
    self_imitation: SelfImitationSettings | None = None  # None: off
    prior: PriorSettings | None = None  # None: explore with the policy alone

    @property
    def side(self) -> AuxBatchSpec | None:
        return AuxBatchSpec(priority="self_imitation", return_to_go=True) if self.self_imitation else None

    def structure(self) -> dict[str, Any]:
        prior = {"hidden": [int(width) for width in self.prior.hidden]} if self.prior else None
        return super().structure() | {"prior": prior}


@dataclass(frozen=True, kw_only=True)
class SunriseSettings(SoftSettings):
    structural: ClassVar[tuple[str, ...]] = (*SoftSettings.structural, "members")

    name: Literal["sunrise"] = "sunrise"
    members: int = 5  # SAC agents, each with its own actor, critics and temperature
    mask_rate: float = 0.5  # the chance that a member learns from a step
    backup_temperature: float = 20.0  # T in the weight sigmoid(-T·σ) + 0.5; 0 weighs all errors alike
    ucb: float = 1.0  # λ in mean(Q) + λ·std(Q), by which an exploring action is chosen

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("members", self.members)
        number("mask_rate", self.mask_rate, above=0, most=1)
        number("backup_temperature", self.backup_temperature, least=0)
        number("ucb", self.ucb, least=0)

    @property
    def masks(self) -> tuple[int, float]:
        return self.members, self.mask_rate


@dataclass(frozen=True, kw_only=True)
class ViewSettings(SoftSettings):
    """What DrQ and the agents built on it have."""

    lr: float = 1e-3
    tau: float = 0.01
    target_every: int = 2
    actor_every: int = 2
    temperature: float = 0.1
    augment: tuple[AugmentSettings, ...] = (AugmentSettings(name="shift"),)
    target_views: int = 2  # K: views of next_obs that the target averages
    loss_views: int = 2  # M: views of obs that the loss averages

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("target_views", self.target_views)
        whole("loss_views", self.loss_views)

    def _check_obs(self, obs: Space) -> list[Step]:
        if not find_images(obs, self.image_layout, self.images):
            raise InputError(
                f"agent.name is {self.name}, which learns from images, but the observation {obs} has none. "
                f"{IMAGE_RULE} Observe pixels, or use sac."
            )
        return super()._check_obs(obs)


@dataclass(frozen=True, kw_only=True)
class DrQSettings(ViewSettings):
    name: Literal["drq"] = "drq"


@dataclass(frozen=True, kw_only=True)
class KSLSettings(ViewSettings):
    structural: ClassVar[tuple[str, ...]] = (*ViewSettings.structural, "model_hidden")

    name: Literal["ksl"] = "ksl"
    window: int = 3  # k: the steps that the transition model rolls
    momentum: float = 0.05  # how far the momentum encoder moves at each update
    model_hidden: tuple[int, ...] = (256,)  # the hidden layers of the transition model and of each head
    model_lr: float | None = None  # of the latent loss; None: lr

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("window", self.window)
        number("momentum", self.momentum, above=0, most=1)
        whole("model_hidden", *self.model_hidden)
        if self.model_lr is not None:
            number("model_lr", self.model_lr, above=0)

    @property
    def side(self) -> AuxBatchSpec:
        return AuxBatchSpec(window=self.window)


@dataclass(frozen=True, kw_only=True)
class OwnAgentSettings(AgentSettings):
    """An agent of the user's own. It makes of the common settings what it likes."""

    name: str  # module:Class
    args: dict[str, Any] = field(default_factory=dict)  # keyword arguments for its constructor

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_import_path(self.name):
            raise InputError(f"name must be an agent's name, or module:Class, not {self.name!r}.")

    def _check_action(self, action: Space) -> None:
        if "items" in action.tree:
            raise InputError(f"An agent's action is one array, but the env's is {action}. Wrap the env.")

    def _check_obs(self, obs: Space) -> list[Step]:
        return []


AnyAgentSettings = (
    DQNSettings | SACSettings | TD3Settings | SunriseSettings | DrQSettings | KSLSettings | OwnAgentSettings
)
