"""The settings of KSL."""

from dataclasses import dataclass
from typing import Literal

from distreplay.agents.algorithms.drq_settings import ViewSettings
from distreplay.agents.batch_specs import BatchSpec, OfWindows
from distreplay.agents.networks.settings import MAX_COPIES, MLPShape, check_widths
from distreplay.core.actions import ActionParts
from distreplay.core.schedule import Schedule, check_rate
from distreplay.core.validation import whole


@dataclass(frozen=True, kw_only=True)
class KSLSettings(ViewSettings):
    name: Literal["ksl"] = "ksl"
    window: int = 3  # k: the steps that the transition model rolls, up to 4,096
    momentum: float | Schedule = 0.05  # how far the momentum encoder moves at each update
    model_hidden: tuple[int, ...] = (256,)  # of the transition model and each head, with the limits of agent.hidden
    model_lr: float | Schedule | None = None  # of the latent loss; None: lr

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("window", self.window, most=MAX_COPIES)
        check_rate("momentum", self.momentum, above=0, most=1)
        check_widths("model_hidden", self.model_hidden)
        check_rate("model_lr", self.model_lr, above=0, optional=True)

    @property
    def batch_specs(self) -> dict[str, BatchSpec]:
        return {**super().batch_specs, "windows": OfWindows(length=self.window)}

    @property
    def views(self) -> int:
        return max(super().views, self.window)

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        latent = features + critic_only
        transition = MLPShape((latent + action.continuous, *self.model_hidden, latent), layer_norm=True)
        heads = MLPShape((latent, *self.model_hidden, latent), copies=2)
        return [*super().mlp_shapes(features, action, critic_only), transition, heads]
