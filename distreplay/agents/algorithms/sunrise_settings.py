"""The settings of SUNRISE."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from distreplay.agents.algorithms.sac_settings import SoftSettings
from distreplay.agents.batch_specs import BatchSpec, OfSteps
from distreplay.agents.networks.settings import MAX_COPIES, MLPShape
from distreplay.core.actions import ActionParts
from distreplay.core.applies import Needs, Only, Unless
from distreplay.core.validation import number, whole
from distreplay.replay.options import Masks
from distreplay.replay.spec import MAIN


@dataclass(frozen=True, kw_only=True)
class SunriseSettings(SoftSettings):
    name: Literal["sunrise"] = "sunrise"
    members: int = 5  # SAC agents, up to 4,096, each with its own actor, critics and temperature
    mask_rate: Annotated[float, Unless("members", 1)] = 0.5  # the chance that a member learns from a step
    # T in the weight sigmoid(-T·σ) + 0.5; 0 weighs all errors alike
    backup_temperature: Annotated[float, Unless("members", 1)] = 20.0
    # λ in mean(Q) + λ·std(Q), by which an exploring action is chosen; with critic_only, a random member's is
    ucb: Annotated[float, Unless("members", 1), Only("critic_only", None, ()), Needs.NEW_STEPS] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("members", self.members, most=MAX_COPIES)
        number("mask_rate", self.mask_rate, above=0, most=1)
        number("backup_temperature", self.backup_temperature, least=0)
        number("ucb", self.ucb, least=0)

    @property
    def batch_specs(self) -> dict[str, BatchSpec]:
        return {MAIN: OfSteps(bootstrap_mask=Masks(self.members, self.mask_rate))}

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        of_one = super().mlp_shapes(features, action, critic_only)
        return [replace(mlp, copies=mlp.copies * self.members) for mlp in of_one]
