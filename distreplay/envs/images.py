"""What `env.resize`, `env.grayscale` and `env.frame_stack` make of an observation, for plain and vector envs alike."""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector.utils import batch_space

from distreplay.core.errors import InputError
from distreplay.core.spaces import Space, key_name
from distreplay.envs.settings import EnvSettings


class ImageOptions:
    """Applies `env.resize` and `env.grayscale` to the images at `paths`. `space` is the observation's after that."""

    def __init__(self, space: spaces.Space, settings: EnvSettings) -> None:
        option = "resize" if settings.resize else "grayscale"
        layout = Space.of(space)
        images = _images(layout.flatten(space))
        if not images:
            raise InputError(
                f"env.{option} needs an image, but the observation is {layout}. Set env.pixels, or remove the option."
            )
        self._stages: dict[str, list[gymnasium.ObservationWrapper]] = {}
        for path, image in images.items():
            channels = image.shape[2] if len(image.shape) == 3 else 1
            is_bytes = image.dtype == np.uint8 and image.low.max() == 0 and image.high.min() == 255
            if not is_bytes or channels not in ((1, 3) if settings.grayscale else (1, 2, 3, 4)):
                raise InputError(
                    f"env.{option} needs uint8 images in 0..255 with their channels last, but {path} is "
                    f"{layout.leaves[path]}. Convert it in the env, or remove the option."
                )
            leaf: Any = _Leaf(image)
            if settings.resize:
                leaf = wrappers.ResizeObservation(leaf, (settings.resize[0], settings.resize[1]))
                self._stages.setdefault(path, []).append(leaf)
            if settings.grayscale and channels == 3:
                self._stages.setdefault(path, []).append(wrappers.GrayscaleObservation(leaf))
        self.paths = list(self._stages)
        self.space = _with_leaves(space, {path: stages[-1].observation_space for path, stages in self._stages.items()})

    def apply(self, path: str, image: np.ndarray) -> np.ndarray:
        for stage in self._stages[path]:
            image = stage.observation(image)
        return image


def stacked_space(space: spaces.Space, size: int, leave: Collection[str] = ()) -> tuple[spaces.Space, list[str]]:
    """Return the space under `env.frame_stack`, and the paths of the leaves that are stacked. None is in `leave`."""
    layout = Space.of(space)
    arrays = {
        path: leaf
        for path, leaf in layout.flatten(space).items()
        if layout.leaves[path].is_array and not is_goal(path) and path not in leave
    }
    leaves = _images(arrays) or arrays
    if not leaves:
        raise InputError(
            f"env.frame_stack needs an array that is not a goal, but the observation is {layout}. Remove it."
        )
    return _with_leaves(space, {path: _stacked_leaf(leaf, size) for path, leaf in leaves.items()}), list(leaves)


def is_goal(key: Any) -> bool:
    return any(part.startswith(("achieved_", "desired_")) for part in key_name(key).split("/"))


class _Leaf(gymnasium.Env):
    """Stands in for an env, so that Gymnasium's wrappers can be built for one leaf of its observation."""

    def __init__(self, space: spaces.Space) -> None:
        self.observation_space = space


def _stacked_leaf(leaf: spaces.Space, size: int) -> spaces.Space:
    if isinstance(leaf, spaces.MultiDiscrete):  # `batch_space` would make a Box, which agents do not read one-hot
        return spaces.MultiDiscrete(np.stack([leaf.nvec] * size), leaf.dtype, start=np.stack([leaf.start] * size))
    if isinstance(leaf, spaces.MultiBinary):
        return spaces.MultiBinary((size, *leaf.shape))
    return batch_space(leaf, size)


def _images(leaves: Mapping[str, spaces.Space]) -> dict[str, spaces.Box]:
    return {
        path: leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, spaces.Box) and (len(leaf.shape) == 3 or (len(leaf.shape) == 2 and leaf.dtype == np.uint8))
    }


def _with_leaves(space: spaces.Space, new: Mapping[str, spaces.Space], path: str | None = None) -> spaces.Space:
    """Return `space` with the leaves at the paths in `new` replaced."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return new.get("obs" if path is None else path, space)
    items: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    prefix = "" if path is None else f"{path}/"
    parts = [(key, _with_leaves(part, new, prefix + key_name(key))) for key, part in items]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in parts)
