"""The wrappers behind the `env` options: a user's own, and Gymnasium's, applied to the parts of a Dict too."""

import copy
from collections import deque
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError
from distreplay.core.imports import call_path, shape_of
from distreplay.core.spaces import Space
from distreplay.core.values import check_result
from distreplay.envs.action_bounds import BoundedActions
from distreplay.envs.action_mask import MaskFromInfo, key_in_info, mask_paths, stays_legal
from distreplay.envs.checked import Checked, layers, own_wrappers, with_checks
from distreplay.envs.images import ImageOptions, is_goal, stacked_space
from distreplay.envs.mask_methods import with_called_masks
from distreplay.envs.rendering import ByteFrames, check_renderer
from distreplay.envs.reward_function import RewardFunction
from distreplay.envs.settings import EnvSettings, as_plugin


def wrap(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    """Apply the `env` options. The result gives a float reward, bool flags and an info dict, or raises BadValue."""
    changes_obs = bool(settings.resize or settings.grayscale or settings.frame_stack > 1)
    env = with_checks(env, obs=changes_obs and not settings.pixels)
    if key := key_in_info(env.observation_space, settings):
        env = with_called_masks(env, key)
    if settings.action_bounds:
        env = BoundedActions(env, settings.action_bounds)
    if settings.atari:
        env = _atari(env, settings)
    if settings.own_step_limit is not None:
        env = wrappers.TimeLimit(env, settings.own_step_limit)
    # Repeats come before rendering, so that no frame is drawn only to be skipped.
    if settings.action_repeat > 1:
        env = RepeatAction(env, settings.action_repeat, settings.action_mask or None)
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


def before_options(env: gymnasium.Env) -> list[gymnasium.Env]:
    """List the layers that the user made, in a result of `wrap`: the env, then any wrappers and `env.reward`."""
    checked = next(layer for layer in layers(env) if isinstance(layer, Checked))
    return [layer for layer in layers(checked.env) if not isinstance(layer, ByteFrames)]


def has_own_wrappers(env: gymnasium.Env) -> bool:
    """Whether a result of `wrap` has wrappers of the user's, from `env.wrappers` or from a factory."""
    return any(not isinstance(wrapper, OwnReward) for wrapper in own_wrappers(before_options(env)[-1]))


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
    return OwnReward(env, RewardFunction(settings.reward)) if settings.reward else env


class OwnReward(gymnasium.Wrapper):
    """Replaces the env's reward with that of `env.reward`."""

    def __init__(self, env: gymnasium.Env, function: RewardFunction) -> None:
        super().__init__(env)
        self._function = function

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        result = self.env.reset(seed=seed, options=options)
        check_result("reset", result)
        obs, info = result
        self._obs = copy.deepcopy(obs)  # the env may reuse its array
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        result = self.env.step(action)
        check_result("step", result)
        obs, reward, terminated, truncated, info = result
        paid = self._function(self._obs, action, obs, reward, info)
        self._obs = copy.deepcopy(obs)
        return obs, paid, terminated, truncated, info


class RepeatAction(gymnasium.Wrapper):
    """Takes an action `times` times and sums the rewards. An episode's end stops it, as does a mask that forbids it."""

    def __init__(self, env: gymnasium.Env, times: int, mask_key: str | None) -> None:
        super().__init__(env)
        self._times = times
        self._mask_key = mask_key
        self._parts = ActionParts(Space.of(env.action_space, "action"))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        total = 0.0
        for _ in range(self._times):
            obs, reward, terminated, truncated, info = self.env.step(_own_copy(action))
            total += float(reward)
            if terminated or truncated:
                break
            if self._mask_key and not stays_legal(self._parts, action, self._mask_key, obs, info):
                break
        return obs, total, terminated, truncated, info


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


def _own_copy(action: Any) -> Any:
    """An action that the env may write to. `deepcopy` alone would slow a cheap env's steps."""
    if isinstance(action, np.generic):
        return action
    return action.copy() if isinstance(action, np.ndarray) else copy.deepcopy(action)


def _atari(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    if len(env.observation_space.shape or ()) < 2:
        raise InputError("env.atari is on, but the env does not observe the screen. Remove env.kwargs.obs_type.")
    height, width = settings.resize or (84, 84)
    return wrappers.AtariPreprocessing(env, screen_size=(width, height))


def _observe_pixels(env: gymnasium.Env) -> gymnasium.Env:
    check_renderer(env)
    space = env.observation_space
    rendered: gymnasium.Env = wrappers.AddRenderObservation(env)
    goals = {key: part for key, part in space.items() if is_goal(key)} if isinstance(space, spaces.Dict) else {}
    if not goals:
        return rendered
    return wrappers.TransformObservation(
        env,
        lambda obs: {"observation": env.render(), **{key: obs[key] for key in goals}},
        spaces.Dict({"observation": rendered.observation_space, **goals}),
    )


def _transform_images(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    layout = Space.of(env.observation_space)
    options = ImageOptions(env.observation_space, settings)

    def transform(obs: Any) -> Any:
        flat = layout.flatten(obs)
        for path in options.paths:
            flat[path] = options.apply(path, flat[path])
        return layout.nest(flat)

    return wrappers.TransformObservation(env, transform, options.space)
