"""The `reward` section of a config. Loads no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from distreplay.core.applies import Unless
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.validation import number, one_of, whole

MAX_SIDE = 1024
MAX_FRAMES_PER_PASS = 2**20
MAX_ACTORS = 256


@dataclass(frozen=True, kw_only=True)
class RewardSettings:
    path: Path  # the file that `distreplay fit-reward` wrote
    kind: Literal["goal", "subgoal", "classifier"] = "goal"  # which formula turns embeddings into rewards
    # The key of the observation's image that is judged. None: rendered frames; where steps have none, its only image.
    image: str | None = None
    encoder: str | None = None  # module:function of a frozen encoder; None: the one in the file
    encoder_args: dict[str, Any] = field(default_factory=dict)  # its keyword arguments, such as a task's name
    size: tuple[int, int] | None = None  # the height and width that the encoder gets, 8 to 1,024; None: as fitted
    frames_per_pass: int = 64  # that the encoder gets at once, up to 1,048,576
    scale: float | None = None  # c in −c·‖φ − g‖; None: as fitted
    subgoal_radius: float | None = None  # within which a subgoal is reached; None: as fitted
    actors: int = 0  # labelling actors, up to 256; 0: each worker labels its own steps
    # of the labelling actors, or of a Labeller used alone
    device: Annotated[Literal["cpu", "cuda"], Unless("kind", "subgoal")] = "cpu"

    def __post_init__(self) -> None:
        one_of("kind", self.kind, "goal", "subgoal", "classifier")
        whole("frames_per_pass", self.frames_per_pass, most=MAX_FRAMES_PER_PASS)
        whole("actors", self.actors, least=0, most=MAX_ACTORS)
        whole("size", *self.size or (), least=8, most=MAX_SIDE)
        for name, kind in (("scale", "goal"), ("subgoal_radius", "subgoal")):
            value = getattr(self, name)
            number(name, value, least=0, optional=True)
            if value is not None and self.kind != kind:
                raise InputError(f"{name} is for the {kind} reward, but kind is {self.kind}. Remove one.")
        if self.encoder_args and self.encoder is None:
            raise InputError("encoder_args are for a frozen encoder. Name it in encoder.")
        if self.actors and self.kind == "subgoal":
            raise CannotCombine("actors cannot label subgoals: the agent needs each as it acts. Set actors to 0.")
