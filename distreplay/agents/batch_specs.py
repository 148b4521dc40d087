"""How an agent declares the batches that its update needs. Loads no torch.

`AgentSettings.batch_specs` gives them by name. The buffer's options, the learner's draws and the trial of a user's
agent all follow from that. With

    {MAIN: OfSteps(), "windows": OfWindows(length=3)}

the learner calls `agent.update(transitions, windows=windows)`.
"""

from dataclasses import dataclass

from distreplay.agents.networks.settings import MAX_COPIES
from distreplay.core.errors import InputError
from distreplay.core.validation import whole
from distreplay.replay.options import Masks


@dataclass(frozen=True, kw_only=True)
class SequenceSettings:
    """The sequences that a recurrent agent learns from."""

    length: int = 32  # steps that each trains on
    burn_in: int = 8  # steps before those, which only bring the memory up to date
    stride: int | None = None  # steps between the starts of two, up to length; None: length
    stored_state: bool = True  # start from the memory that the worker had there; False: from none

    def __post_init__(self) -> None:
        whole("length", self.length, most=MAX_COPIES)
        whole("burn_in", self.burn_in, least=0, most=MAX_COPIES)
        whole("stride", self.stride, most=self.length, optional=True)


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """The batch named `MAIN` follows `replay.priority`, and the update's TD errors are its priorities.

    Any other is drawn uniformly. With `own_priority`, it follows a priority of its name, which the update sets.
    """

    own_priority: bool = False


@dataclass(frozen=True, kw_only=True)
class OfSteps(BatchSpec):
    """`Transitions` of up to `replay.n_step` steps each."""

    return_to_go: bool = False  # with `final_obs`, and the extra fields return_to_go and final_discount
    running_return: bool = False  # with that extra field. Under hindsight it has the return-to-go in its place.
    bootstrap_mask: Masks | None = None  # with the extra field mask: which members of an ensemble learn from a step


@dataclass(frozen=True, kw_only=True)
class OfWindows(BatchSpec):
    """`Windows` of `length` consecutive steps of one episode."""

    length: int


@dataclass(frozen=True, kw_only=True)
class OfSequences(BatchSpec):
    """A `SequenceBatch`. Only a recurrent agent's main batch is one."""

    sequences: SequenceSettings


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """A further batch that a user's own agent asks for in its config."""

    window: int | None = None  # consecutive steps in each row, up to 4,096; None: transitions, as in the main batch
    own_priority: bool = False  # draw it by priorities that the update gives; False: uniformly
    return_to_go: bool = False  # transitions come with their return to the episode's end

    def __post_init__(self) -> None:
        whole("window", self.window, most=MAX_COPIES, optional=True)
        if self.window and self.return_to_go:
            raise InputError("return_to_go comes with transitions, but window is set. Ask for two batches.")

    def spec(self) -> BatchSpec:
        if self.window:
            return OfWindows(length=self.window, own_priority=self.own_priority)
        return OfSteps(return_to_go=self.return_to_go, own_priority=self.own_priority)
