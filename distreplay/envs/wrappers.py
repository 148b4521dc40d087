"""The wrappers behind the `env` options: a user's own, and Gymnasium's, applied to the parts of a Dict too."""

import copy
import math
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector.utils import batch_space

from distreplay.core.errors import InputError
from distreplay.core.imports import Plugin, as_arguments, call_path, import_path, require_signature, shape_of
from distreplay.core.spaces import Space, key_name
from distreplay.core.values import BadValue, as_number, check_result
from distreplay.envs.action_mask import MaskFromInfo, mask_paths
from distreplay.envs.checked import layers, with_checks
from distreplay.envs.rendering import check_renderer
from distreplay.envs.settings import EnvSettings, as_plugin


def wrap(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    """Apply the `env` options. The result gives a float reward, bool flags and an info dict, or raises BadValue."""
    changes_obs = bool(settings.resize or settings.grayscale or settings.frame_stack > 1)
    env = with_checks(env, obs=changes_obs and not settings.pixels)
    if settings.atari:
        env = _atari(env, settings)
    # Repeats come before rendering, so that no frame is drawn only to be skipped.
    if settings.action_repeat > 1:
        env = wrappers.RepeatAction(env, settings.action_repeat)
    if settings.max_episode_steps is not None:
        env = wrappers.TimeLimit(env, settings.max_episode_steps)
    if settings.pixels:
        env = _observe_pixels(env)
    if (settings.resize or settings.grayscale) and not settings.atari:
        env = _transform_images(env, settings)
    if settings.frame_stack > 1:
        env = StackFrames(env, settings.frame_stack)
    if settings.action_mask and not mask_paths(Space.of(env.observation_space), settings.action_mask):
        env = MaskFromInfo(env, settings.action_mask)
    return env


def stacked_keys(env: gymnasium.Env) -> dict[str, int]:
    """The number of frames in each leaf that `env.frame_stack` has stacked, by path."""
    stacking = (layer for layer in layers(env) if isinstance(layer, StackFrames))
    return {path: layer.size for layer in stacking for path in layer.stacked_frames}


def with_plugins(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    """Apply `env.wrappers`, and then `env.reward`."""
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise InputError(f"env.id {settings.id} must set self.{name} to a Gymnasium space.")
    for index, wrapper in enumerate(map(as_plugin, settings.wrappers)):
        what = f"env.wrappers.{index}"
        env = call_path(wrapper.name, what, {"env": env}, wrapper.args)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"{what} {wrapper.name} must return a gymnasium.Env, not {shape_of(env)}.")
    return with_own_reward(env, settings)


def with_own_reward(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    return OwnReward(env, as_plugin(settings.reward)) if settings.reward else env


class OwnReward(gymnasium.Wrapper):
    """Replaces the env's reward with that of `env.reward`."""

    def __init__(self, env: gymnasium.Env, plugin: Plugin) -> None:
        super().__init__(env)
        self._what, function = f"env.reward {plugin.name}", import_path(plugin.name, "env.reward")
        require_signature(function, self._what, ["obs", "action", "next_obs", "reward", "info"], plugin.args)
        self._function = partial(function, **as_arguments(plugin.args, "env.reward.args"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        check_result("reset", result := self.env.reset(seed=seed, options=options))
        obs, info = result
        self._obs = copy.deepcopy(obs)  # the env may reuse its array
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        check_result("step", result := self.env.step(action))
        obs, reward, terminated, truncated, info = result
        reward, self._obs = self._function(self._obs, action, obs, reward, info), copy.deepcopy(obs)
        if reward is None or math.prod(np.shape(reward)) != 1:
            raise BadValue(f"{self._what} must return one number, not {shape_of(reward)}.")
        return obs, as_number(self._what, reward), terminated, truncated, info


class StackFrames(gymnasium.Wrapper):
    """Stacks the last `size` values of each image, or of each array where there is no image. Goals are not stacked."""

    def __init__(self, env: gymnasium.Env, size: int) -> None:
        super().__init__(env)
        self._layout = Space.of(env.observation_space)
        self.size = size
        self.observation_space, paths = stacked_space(env.observation_space, size)
        self.stacked_frames: dict[str, deque[np.ndarray]] = {path: deque(maxlen=size) for path in paths}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._push(obs, self.size), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._push(obs, 1), reward, terminated, truncated, info

    def _push(self, obs: Any, copies: int) -> Any:
        flat = self._layout.flatten(obs)
        for path, frames in self.stacked_frames.items():
            frames.extend([np.array(flat[path])] * copies)
            flat[path] = np.stack(frames)
        return self._layout.nest(flat)


def stacked_space(space: spaces.Space, size: int) -> tuple[spaces.Space, list[str]]:
    """Return the space under `env.frame_stack`, and the paths of the leaves that are stacked."""
    layout = Space.of(space)
    arrays = {p: leaf for p, leaf in layout.flatten(space).items() if layout.leaves[p].is_array and not _is_goal(p)}
    if not (leaves := _images(arrays) or arrays):
        raise InputError(
            f"env.frame_stack needs an array that is not a goal, but the observation is {layout}. Remove it."
        )
    return _with_leaves(space, {path: _stacked_leaf(leaf, size) for path, leaf in leaves.items()}), list(leaves)


class _Leaf(gymnasium.Env):
    """Stands in for an env, so that Gymnasium's wrappers can be built for one leaf of its observation."""

    def __init__(self, space: spaces.Space) -> None:
        self.observation_space = space


def _atari(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    if len(env.observation_space.shape or ()) < 2:
        raise InputError("env.atari is on, but the env does not observe the screen. Remove env.kwargs.obs_type.")
    height, width = settings.resize or (84, 84)
    return wrappers.AtariPreprocessing(env, screen_size=(width, height))


def _observe_pixels(env: gymnasium.Env) -> gymnasium.Env:
    check_renderer(env)
    space = env.observation_space
    rendered: gymnasium.Env = wrappers.AddRenderObservation(env)
    goals = {key: part for key, part in space.items() if _is_goal(key)} if isinstance(space, spaces.Dict) else {}
    if not goals:
        return rendered
    return wrappers.TransformObservation(
        env,
        lambda obs: {"observation": env.render(), **{key: obs[key] for key in goals}},
        spaces.Dict({"observation": rendered.observation_space, **goals}),
    )


def _transform_images(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    option = "resize" if settings.resize else "grayscale"
    layout = Space.of(env.observation_space)
    if not (images := _images(layout.flatten(env.observation_space))):
        raise InputError(
            f"env.{option} needs an image, but the observation is {layout}. Set env.pixels, or remove the option."
        )
    steps: list[tuple[str, gymnasium.ObservationWrapper]] = []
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
            steps.append((path, leaf))
        if settings.grayscale and channels == 3:
            steps.append((path, wrappers.GrayscaleObservation(leaf)))

    def transform(obs: Any) -> Any:
        flat = layout.flatten(obs)
        for path, step in steps:
            flat[path] = step.observation(flat[path])
        return layout.nest(flat)

    space = _with_leaves(env.observation_space, {path: step.observation_space for path, step in steps})
    return wrappers.TransformObservation(env, transform, space)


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


def _is_goal(key: Any) -> bool:
    return any(part.startswith(("achieved_", "desired_")) for part in key_name(key).split("/"))


def _with_leaves(space: spaces.Space, new: Mapping[str, spaces.Space], path: str | None = None) -> spaces.Space:
    """Return `space` with the leaves at the paths in `new` replaced."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return new.get("obs" if path is None else path, space)
    items: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    prefix = "" if path is None else f"{path}/"
    parts = [(key, _with_leaves(part, new, prefix + key_name(key))) for key, part in items]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in parts)
