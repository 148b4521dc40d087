"""The entries of `agent.augment`, their arguments, and the leaves that each applies to. Loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal

from distreplay.agents.networks.settings import MAX_SIDE
from distreplay.agents.preprocessing.images import IMAGE_RULE, Image, by_size
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.core.validation import number, one_of, suggestion, whole


@dataclass(frozen=True)
class Args:
    """The arguments of an augmentation."""

    on_images: ClassVar[bool] = True

    def size_after(self, height: int, width: int) -> tuple[int, int]:
        """The size of the result for an image of this size, or InputError where it cannot take one."""
        return height, width


@dataclass(frozen=True)
class ShiftArgs(Args):
    pad: int = 4  # the largest move, in pixels each way
    fill: Literal["replicate", "zeros"] = "replicate"  # what comes in from beyond the edge

    def __post_init__(self) -> None:
        whole("pad", self.pad, least=0)
        one_of("fill", self.fill, "replicate", "zeros")

    def size_after(self, height: int, width: int) -> tuple[int, int]:
        if self.pad >= min(height, width):
            raise InputError(f"A shift by {self.pad} can empty a {height}×{width} image. Lower its pad.")
        return height, width


@dataclass(frozen=True)
class SizeArgs(Args):
    size: int | Sequence[int]  # of the result: one side, or [height, width], each up to 16,384

    def __post_init__(self) -> None:
        if len(self.sides) != 2:
            raise InputError(f"size must be one side or [height, width], not {self.size!r}.")
        whole("size", *self.sides, most=MAX_SIDE)

    @property
    def sides(self) -> tuple[Any, ...]:
        return tuple(self.size) if isinstance(self.size, list | tuple) else (self.size, self.size)


class CropArgs(SizeArgs):
    def size_after(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.sides
        if rows > height or columns > width:
            raise InputError(
                f"A crop of {rows}×{columns} is larger than the {height}×{width} image. Lower its size, or "
                "use translate."
            )
        return rows, columns


class TranslateArgs(SizeArgs):
    def size_after(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.sides
        if rows < height or columns < width:
            raise InputError(
                f"A canvas of {rows}×{columns} is smaller than the {height}×{width} image. Raise its size, or use crop."
            )
        return rows, columns


@dataclass(frozen=True)
class ScaleArgs(Args):
    on_images: ClassVar[bool] = False
    low: float = 0.5  # the factor is uniform from here
    high: float = 1.5  # to here
    per: Literal["row", "dimension"] = "row"  # what gets a factor of its own

    def __post_init__(self) -> None:
        number("low", self.low)
        number("high", self.high, least=self.low)
        one_of("per", self.per, "row", "dimension")


@dataclass(frozen=True)
class NoiseArgs(Args):
    on_images: ClassVar[bool] = False
    std: float = 0.1  # in the observation's own units
    share: float = 1.0  # the chance that a row gets noise

    def __post_init__(self) -> None:
        number("std", self.std, least=0)
        number("share", self.share, least=0, most=1)


BUILT_IN: dict[str, type[Args]] = {
    "shift": ShiftArgs,
    "crop": CropArgs,
    "translate": TranslateArgs,
    "scale": ScaleArgs,
    "noise": NoiseArgs,
}


@dataclass(frozen=True, kw_only=True)
class AugmentSettings:
    """One entry of `agent.augment`."""

    name: str  # shift, crop, translate, scale, noise, a class of kornia.augmentation, or module:name
    args: dict[str, Any] = field(default_factory=dict)  # its arguments
    keys: tuple[str, ...] | None = None  # the leaves to change; None: every image, or every float state
    shared: bool | None = None  # one draw for obs and next_obs; None: for states, but not for images

    def __post_init__(self) -> None:
        if self.keys is not None and not self.keys:
            raise InputError("keys is empty, so the augmentation applies to nothing. Leave it out for all.")
        self.parsed()

    @property
    def is_kornia(self) -> bool:
        return self.name not in BUILT_IN and ":" not in self.name

    def parsed(self) -> Args:
        """Check and return the arguments. Those of a kornia class are checked later, by running it."""
        if self.name not in BUILT_IN:
            return Args()
        known = {item.name: item for item in fields(BUILT_IN[self.name])}
        for key in self.args:
            if key not in known:
                raise InputError(
                    f"args.{key} is not an argument of {self.name}, which takes {', '.join(known)}."
                    f"{suggestion(key, known)}"
                )
        for key, item in known.items():
            if item.default is MISSING and key not in self.args:
                raise InputError(f"args.{key} must be given for {self.name}.")
        try:
            return BUILT_IN[self.name](**self.args)
        except InputError as error:
            raise InputError(f"args.{error}") from None


@dataclass(frozen=True)
class Step:
    """An entry, and the leaves that it changes. The leaves of one group share each draw."""

    entry: AugmentSettings
    groups: list[list[str]]
    images: dict[str, Image]  # those leaves as they reach this step; empty for states

    @property
    def shared(self) -> bool:
        return not self.images if self.entry.shared is None else self.entry.shared


def plan(
    entries: Sequence[AugmentSettings], obs: Space, images: Mapping[str, Image]
) -> tuple[list[Step], dict[str, Image]]:
    """Work out which leaves each entry changes. Returns the steps, and the images with their sizes after the last."""
    images = dict(images)
    states = [p for p, leaf in obs.leaves.items() if leaf.dtype.kind == "f" and p not in images]
    steps = []
    for index, entry in enumerate(entries):
        args = entry.parsed()
        # A user's own takes the images, unless there are none or its keys say otherwise.
        on_images = bool(images.keys() & set(entry.keys or images)) if ":" in entry.name else args.on_images
        try:
            keys = _keys(entry, obs, list(images) if on_images else states, on_images)
            chosen = {key: images[key] for key in keys if on_images}
            for key, image in chosen.items():
                images[key] = replace(image, size=args.size_after(*image.size))
        except InputError as error:
            raise InputError(f"{label(index, entry)}: {error}") from None
        steps.append(Step(entry, list(by_size(chosen).values()) or [keys], chosen))
    return steps, images


def label(index: int, entry: AugmentSettings) -> str:
    return f"agent.augment[{index}] ({entry.name})"


def _keys(entry: AugmentSettings, obs: Space, fitting: list[str], on_images: bool) -> list[str]:
    kind = "image" if on_images else "float state"
    for key in entry.keys or ():
        if key not in obs.leaves:
            raise InputError(
                f"The observation has no key {key!r}; it has {', '.join(obs.leaves)}.{suggestion(key, obs.leaves)}"
            )
        if key not in fitting:
            raise InputError(f"It changes {kind}s, and {key!r} is {obs.leaves[key]}. Take it out of keys.")
    if not fitting:
        unknown = "" if entry.name in BUILT_IN else suggestion(entry.name, BUILT_IN)
        raise InputError(
            f"It applies to nothing: the observation {obs} has no {kind}. "
            f"{IMAGE_RULE + ' ' if on_images else ''}Remove the entry.{unknown}"
        )
    return [key for key in fitting if entry.keys is None or key in entry.keys]
