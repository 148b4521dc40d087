"""The settings of R2D2 and of recurrent SAC."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, get_args

from distreplay.agents.algorithms.sac_settings import MixedSettings
from distreplay.agents.batch_specs import BatchSpec, OfSequences, SequenceSettings
from distreplay.agents.networks.settings import MAX_WIDTH, CellName, MLPShape, NatureEncoderSettings
from distreplay.agents.settings import AgentSettings
from distreplay.core.actions import ActionParts
from distreplay.core.schedule import Schedule
from distreplay.core.validation import one_of, whole
from distreplay.replay.spec import MAIN


@dataclass(frozen=True, kw_only=True)
class CoreSettings(AgentSettings):
    """The settings shared by the recurrent agents. `hidden` are the layers after the cell."""

    cores: ClassVar[int] = 1

    cell: CellName = "lstm"  # on a CPU, lstm is the faster
    cell_width: int = 128  # up to 2^24
    sequences: SequenceSettings = field(default_factory=SequenceSettings)  # that a batch is made of

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("cell", self.cell, *get_args(CellName))
        whole("cell_width", self.cell_width, most=MAX_WIDTH)

    @property
    def batch_specs(self) -> dict[str, BatchSpec]:
        return {MAIN: OfSequences(sequences=self.sequences)}

    @property
    def views(self) -> int:
        return self.sequences.burn_in + self.sequences.length + 1

    def memory_size(self, action: ActionParts) -> int:
        return self.cores * self.cell_width * (1 + (self.cell == "lstm")) + action.continuous + action.choices

    def core_shapes(self, features: int, action: ActionParts) -> list[MLPShape]:
        width = self.cell_width
        gates = 4 if self.cell == "lstm" else 3
        embedding = MLPShape((features + action.continuous + action.choices, width), self.cores)
        return [embedding, MLPShape((width, gates * width), 2 * self.cores)]


@dataclass(frozen=True, kw_only=True)
class R2D2Settings(CoreSettings):
    action_kind: ClassVar[str] = "discrete"
    default_epsilon: ClassVar[float] = 0.4

    name: Literal["r2d2"] = "r2d2"
    lr: float | Schedule = 1e-3
    hidden: tuple[int, ...] = (128,)
    tau: float | Schedule = 0.02
    grad_clip: float | None = 40.0
    encoder: NatureEncoderSettings = field(default_factory=NatureEncoderSettings)
    rescale: bool = True  # learn h(Q), about the root of Q, so that large rewards need no clipping

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        head = MLPShape((2 * self.cell_width, *self.hidden, 1 + action.choices), torso=self.torso)
        return [*self.core_shapes(features, action), head]


@dataclass(frozen=True, kw_only=True)
class RecurrentSACSettings(CoreSettings, MixedSettings):
    cores: ClassVar[int] = 2

    name: Literal["recurrent_sac"] = "recurrent_sac"
    hidden: tuple[int, ...] = (128, 128)

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        return self.core_shapes(features, action) + super().mlp_shapes(2 * self.cell_width, action, critic_only)
