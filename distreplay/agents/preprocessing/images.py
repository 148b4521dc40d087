"""Finding the leaves of an observation that are images, and the order of their axes. Loads no torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from distreplay.checks import suggestion
from distreplay.errors import InputError
from distreplay.spaces import Leaf, Space

ImageLayout = Literal["auto", "channels_first", "channels_last"]

MIN_SIDE = 8
MAX_CHANNELS = 16  # only to tell the layout; with `image_layout` given, any number will do
IMAGE_RULE = (
    f"An image is a Box of 2 to 4 axes, uint8 in 0..255 or float in 0..1, of at least {MIN_SIDE}×{MIN_SIDE} pixels."
)


@dataclass(frozen=True)
class Image:
    """An image leaf: a stack of `frames` pictures of `channels` channels each."""

    frames: int
    channels: int
    size: tuple[int, int]  # height, width
    channels_last: bool

    @property
    def depth(self) -> int:
        """The channels that reach the network."""
        return self.frames * self.channels

    @property
    def colours(self) -> int:
        """The channels of one picture: a shape cannot say, so 9 channels count as three RGB pictures."""
        return 3 if self.channels % 3 == 0 else 1


def holds_pixels(leaf: Leaf) -> bool:
    """Whether the leaf's values are bytes in 0..255 or floats in 0..1."""
    if leaf.kind != "box" or not (leaf.dtype == np.uint8 or leaf.dtype.kind == "f"):
        return False
    return bool((leaf.low == 0).all() and (leaf.high == (255 if leaf.dtype == np.uint8 else 1)).all())


def find_images(obs: Space, layout: ImageLayout = "auto", names: Collection[str] | None = None) -> dict[str, Image]:
    """The images of a space by path: all that fit `IMAGE_RULE`, or only those in `names`."""
    readings = {path: found for path, leaf in obs.leaves.items() if (found := _readings(leaf))}
    for name in names or ():
        if name not in readings:
            raise InputError(
                f"agent.images names {name!r}, which is not an image of the observation {obs}. "
                f"{IMAGE_RULE}{suggestion(name, readings)}"
            )
    return {
        path: _choose(path, obs.leaves[path], found, layout)
        for path, found in readings.items()
        if names is None or path in names
    }


def by_size(images: Mapping[str, Image]) -> dict[tuple[int, int], list[str]]:
    """Group the images' paths by height and width. Images of one size share an encoder, and every random draw."""
    groups: dict[tuple[int, int], list[str]] = {}
    for path, image in images.items():
        groups.setdefault(image.size, []).append(path)
    return groups


def _readings(leaf: Leaf) -> list[Image]:
    """Every way to read the leaf as an image."""
    if not 2 <= len(leaf.shape) <= 4 or not holds_pixels(leaf):
        return []
    frames, a, b, c = (1, 1, *leaf.shape)[-4:]
    ways = [Image(frames, a, (b, c), channels_last=False)]
    if len(leaf.shape) > 2:
        ways.append(Image(frames, c, (a, b), channels_last=True))
    return [way for way in ways if min(way.size) >= MIN_SIDE]


def _choose(path: str, leaf: Leaf, ways: list[Image], layout: ImageLayout) -> Image:
    if layout != "auto" and len(leaf.shape) > 2:
        for way in ways:
            if way.channels_last == (layout == "channels_last"):
                return way
        raise InputError(
            f"agent.image_layout is {layout}, but then {path!r} of shape {leaf.shape} has a side under "
            f"{MIN_SIDE} pixels. Set it to auto."
        )
    likely = ways if len(ways) == 1 else [way for way in ways if way.channels <= MAX_CHANNELS]
    if len(likely) != 1:
        first, last = (f"{way.channels} channels of {way.size[0]}×{way.size[1]}" for way in ways)
        raise InputError(
            f"The layout of the image {path!r} is ambiguous: its shape {leaf.shape} could be {first} or "
            f"{last}. Set agent.image_layout to channels_first or channels_last."
        )
    return likely[0]
