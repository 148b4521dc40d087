"""An image in the observation, as the source of the frames that a learned reward judges. Loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreplay.core.spaces import Space
from distreplay.core.values import BadValue, as_numbers

CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ObsImage:
    path: str
    space: Space  # of the observation, without its other leaves
    shape: tuple[int, ...]  # of one frame, so without the axis of a stack

    def in_episode(self, obs: Any) -> np.ndarray:
        """Return `frames` of some rows of observations, which are nested as an `Episode` has them."""
        return self.frames(self.space.flatten(obs)[self.path])

    def frames(self, rows: Any) -> np.ndarray:
        """Turn N values of the leaf into bytes (N, H, W) or (N, H, W, C). Of a stack, that is its newest frame."""
        label = self.space.label(self.path)
        frames = as_numbers(label, rows)
        if frames.shape[2:] == self.shape:
            frames = frames[:, -1]
        if frames.shape[1:] != self.shape:
            raise BadValue(f"{label} must have frames of shape {self.shape}, not {frames.shape[1:]}.")
        if len(self.shape) == 3 and self.shape[2] not in CHANNELS:
            frames = np.moveaxis(frames, 1, 3)
        if frames.dtype == np.uint8:
            return frames
        brightest = self.space.leaves[self.path].high.max()
        return np.rint(np.clip(frames * (255 / brightest), 0, 255)).astype(np.uint8)


def images_in(obs: Space, stacks: Mapping[str, int]) -> dict[str, ObsImage]:
    """Find by path the leaves that are images: bytes, or with a channel axis floats in 0..1 or 0..255."""
    images = {}
    for path, leaf in obs.leaves.items():
        shape = leaf.shape[1:] if path in stacks else leaf.shape
        has_channels = len(shape) == 3 and (shape[2] in CHANNELS or shape[0] in CHANNELS)
        is_bytes = leaf.dtype == np.uint8 and (has_channels or len(shape) == 2)
        is_floats = leaf.dtype.kind == "f" and has_channels and leaf.low.min() == 0 and leaf.high.max() in (1, 255)
        if leaf.kind == "box" and (is_bytes or is_floats):
            images[path] = ObsImage(path, obs.without(obs.leaves.keys() - {path}), shape)
    return images
