"""Finding the leaves of an observation that are images or grids, and the order of their axes. Loads no torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.spaces import Leaf, Space
from distreplay.core.validation import suggestion

ImageLayout = Literal["auto", "channels_first", "channels_last"]

MIN_SIDE = 8
MIN_GRID_SIDE = 5  # for a leaf with a channel axis; one with two axes may as well be a stack of vectors
MAX_CHANNELS = 16  # only to tell the layout; with `image_layout` given, any number will do
IMAGE_RULE = (
    "An image has 2 to 4 axes, and holds booleans, floats in 0..1 or 0..255, or integers that span at most 256 values. "
    f"It is at least {MIN_SIDE}×{MIN_SIDE}, or {MIN_GRID_SIDE}×{MIN_GRID_SIDE} if it has a channel axis."
)


@dataclass(frozen=True)
class Scaling:
    """Maps values from `low` to `high` onto 0..1."""

    low: float
    high: float
    logarithmic: bool = False


@dataclass(frozen=True)
class Image:
    """An image leaf: a stack of `frames` pictures of `channels` channels each."""

    frames: int
    channels: int
    size: tuple[int, int]  # height, width
    channels_last: bool
    scaling: Scaling | None = None  # None: it holds bytes in 0..255 or floats in 0..1
    is_grid: bool = False  # its cells are flags or codes, and not a camera's pixels

    @property
    def depth(self) -> int:
        """The channels that reach the network."""
        return self.frames * self.channels

    @property
    def colours(self) -> int:
        """The channels of one picture. The shape does not tell, so any multiple of 3 counts as RGB pictures."""
        return 3 if self.channels % 3 == 0 else 1


def holds_pixels(leaf: Leaf) -> bool:
    """Whether the leaf's values are bytes in 0..255 or floats in 0..1."""
    if leaf.kind != "box" or not (leaf.dtype == np.uint8 or leaf.dtype.kind == "f"):
        return False
    return _spans(leaf, 255 if leaf.dtype == np.uint8 else 1)


def image_paths(obs: Space) -> tuple[str, ...]:
    """The paths of all leaves that fit `IMAGE_RULE`."""
    return tuple(path for path, leaf in obs.leaves.items() if _is_picture(leaf) or _fits_as_grid(leaf))


def picture_paths(obs: Space) -> tuple[str, ...]:
    """The paths of the standard images: at least 8×8, with bytes in 0..255 or floats in 0..1."""
    return tuple(path for path, leaf in obs.leaves.items() if _is_picture(leaf))


def find_images(obs: Space, layout: ImageLayout = "auto", names: Collection[str] | None = None) -> dict[str, Image]:
    """Describe the images in `names` by path, in the order of the space.

    None stands for `picture_paths`, since saved weights whose settings name no images have encoders for just those.
    A new run that has any other image names them all in its settings.
    """
    known = image_paths(obs)
    for name in names or ():
        if name not in known:
            raise InputError(
                f"agent.images names {name!r}, which is not an image of the observation {obs}. "
                f"{IMAGE_RULE}{suggestion(name, known)}"
            )
    chosen = picture_paths(obs) if names is None else names
    return {
        path: (_picture if _is_picture(leaf) else _grid)(path, leaf, layout)
        for path, leaf in obs.leaves.items()
        if path in chosen
    }


def by_size(images: Mapping[str, Image]) -> dict[tuple[int, int], list[str]]:
    """Group the images' paths by height and width. Images of one size share every random draw."""
    groups: dict[tuple[int, int], list[str]] = {}
    for path, image in images.items():
        groups.setdefault(image.size, []).append(path)
    return groups


def _spans(leaf: Leaf, high: float) -> bool:
    return bool((leaf.low == 0).all() and (leaf.high == high).all())


def _is_picture(leaf: Leaf) -> bool:
    return holds_pixels(leaf) and bool(_layouts(leaf, MIN_SIDE))


def _fits_as_grid(leaf: Leaf) -> bool:
    if leaf.kind not in ("box", "multi_binary") or not _layouts(leaf, MIN_GRID_SIDE):
        return False
    if leaf.dtype.kind == "f":
        return _spans(leaf, 1) or _spans(leaf, 255)
    return bool(0 < leaf.high.max() - leaf.low.min() <= 255)


def _layouts(leaf: Leaf, least: int) -> list[Image]:
    """Every way to read the leaf's axes as an image with sides of at least `least`, channels last first."""
    if not 2 <= len(leaf.shape) <= 4 or 0 in leaf.shape:
        return []
    frames, a, b, c = (1, 1, *leaf.shape)[-4:]
    first = Image(frames, a, (b, c), channels_last=False)
    if len(leaf.shape) == 2:
        return [first] if min(first.size) >= MIN_SIDE else []
    return [way for way in (Image(frames, c, (a, b), channels_last=True), first) if min(way.size) >= least]


def _allowed_layouts(path: str, leaf: Leaf, layout: ImageLayout, least: int) -> list[Image]:
    ways = _layouts(leaf, least)
    if layout != "auto" and len(leaf.shape) > 2:
        ways = [way for way in ways if way.channels_last == (layout == "channels_last")]
    if not ways:
        raise InputError(
            f"agent.image_layout is {layout}, but then {path!r} of shape {leaf.shape} has a side under "
            f"{least} pixels. Set it to auto."
        )
    return ways


def _picture(path: str, leaf: Leaf, layout: ImageLayout) -> Image:
    ways = _allowed_layouts(path, leaf, layout, MIN_SIDE)
    likely = ways if len(ways) == 1 else [way for way in ways if way.channels <= MAX_CHANNELS]
    if len(likely) != 1:
        last, first = (f"{way.channels} channels of {way.size[0]}×{way.size[1]}" for way in ways)
        raise InputError(
            f"The layout of the image {path!r} is ambiguous: its shape {leaf.shape} could be {first} or "
            f"{last}. Set agent.image_layout to channels_first or channels_last."
        )
    return likely[0]


def _grid(path: str, leaf: Leaf, layout: ImageLayout) -> Image:
    """Describe any image but a standard one. It prefers a square layout, then few channels, then channels last."""
    ways = _allowed_layouts(path, leaf, layout, MIN_GRID_SIDE)
    image = min(ways, key=lambda way: (way.size[0] != way.size[1], way.channels))
    if leaf.dtype.kind == "f" and _spans(leaf, 1):  # the replay may store it as bytes
        return replace(image, is_grid=True)
    is_camera = _spans(leaf, 255) and min(image.size) >= MIN_SIDE
    # MiniGrid declares 0..255 for codes up to 10. A logarithm keeps those apart, and larger values within 0..1.
    logarithmic = _spans(leaf, 255) and not is_camera
    scaling = Scaling(float(leaf.low.min()), float(leaf.high.max()), logarithmic)
    return replace(image, scaling=scaling, is_grid=not is_camera)
