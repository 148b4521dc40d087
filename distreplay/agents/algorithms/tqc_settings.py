"""The settings of TQC."""

from dataclasses import dataclass
from typing import Literal

from distreplay.agents.algorithms.sac_settings import SoftSettings
from distreplay.agents.networks.settings import MAX_QUANTILES
from distreplay.core.validation import whole


@dataclass(frozen=True, kw_only=True)
class TQCSettings(SoftSettings):
    name: Literal["tqc"] = "tqc"
    quantiles: int = 25  # of each critic, up to 1,024
    drop: int = 2  # the target leaves out this many of the highest quantiles for each critic; fewer than quantiles

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("quantiles", self.quantiles, most=MAX_QUANTILES)
        whole("drop", self.drop, least=0, most=self.quantiles - 1)

    @property
    def critic_outputs(self) -> int:
        return self.quantiles

    @property
    def loss_terms(self) -> int:
        return (self.critics * self.quantiles) ** 2
