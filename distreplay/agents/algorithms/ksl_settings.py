"""The settings of KSL."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from distreplay.agents.algorithms.drq_settings import ViewSettings
from distreplay.agents.settings import AuxBatchSpec
from distreplay.checks import number, whole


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
        number("model_lr", self.model_lr, above=0, optional=True)

    @property
    def aux_batch(self) -> AuxBatchSpec:
        return AuxBatchSpec(window=self.window)
