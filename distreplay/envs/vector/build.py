"""Building the native vector env that `env.vector` asks for."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import as_arguments, call_path, described, import_path, shape_of
from distreplay.envs.action_mask import key_in_info
from distreplay.envs.images import ImageOptions
from distreplay.envs.mask_methods import vector_with_called_masks
from distreplay.envs.reward_function import RewardFunction
from distreplay.envs.settings import EnvSettings, as_plugin
from distreplay.envs.vector.action_masks import MasksFromInfo
from distreplay.envs.vector.base import CheckedVectorEnv
from distreplay.envs.vector.game import is_parallel_env
from distreplay.envs.vector.images import Pixels, StackedFrames, TransformedImages
from distreplay.envs.vector.native import Native
from distreplay.envs.vector.repeat import RepeatedActions
from distreplay.envs.vector.rewards import OwnRewards

SET_BY_THE_RUN = {"num_envs": "workers.envs", "batch_size": "workers.envs", "seed": "run.seed"}  # of EnvPool's options


def check_options(settings: EnvSettings) -> None:
    """Refuse the settings that a native vector env cannot follow."""
    if settings.atari:
        raise CannotCombine(
            f"env.atari drives one emulator at a time, but {settings.id} is built as one vector env. Remove it, as "
            "ALE's and EnvPool's vector envs preprocess by themselves; or use a plain env."
        )
    for name, setting in SET_BY_THE_RUN.items():
        if name in settings.kwargs and (name == "num_envs" or settings.is_envpool):
            raise InputError(f"env.kwargs.{name} is set by the run, from {setting}. Remove it.")


def make_native(spec: EnvSpec, settings: EnvSettings, count: int, rendered: int, threads: int) -> Native:
    """Build `count` envs as one, inside `env.wrappers`. If it can, it draws at least the first `rendered`."""
    kwargs = {**spec.kwargs, **as_arguments(settings.kwargs, "env.kwargs")}
    if settings.is_envpool:
        kwargs.setdefault("num_threads", threads)
    entry: Any = spec.vector_entry_point
    creator = load_env_creator(entry) if isinstance(entry, str) else entry
    if not takes(creator, "num_envs"):
        raise InputError(
            f"env.vector is on, so {settings.id} must take the argument num_envs. Add it, or turn that off."
        )
    if settings.is_simulator and "rendered" in inspect.signature(creator).parameters:
        kwargs["rendered"] = rendered
    step_limit = settings.own_step_limit
    if step_limit is not None and takes(creator, "max_episode_steps"):
        kwargs["max_episode_steps"] = step_limit
        step_limit = None
    if rendered and _renders(creator):
        kwargs.setdefault("render_mode", "rgb_array")
    if spec.max_episode_steps is not None and not settings.is_envpool:  # as `gymnasium.make_vec` passes it
        kwargs.setdefault("max_episode_steps", spec.max_episode_steps)
    try:
        env = _vector(creator(num_envs=count, **kwargs), f"env.id {settings.id}", count)
    except TypeError as error:
        raise InputError(
            f"{settings.id} failed with {described(error)}. Its env.kwargs are {settings.kwargs}."
        ) from None
    try:
        for index, wrapper in enumerate(map(as_plugin, settings.wrappers)):
            what = f"With env.vector, env.wrappers.{index} {wrapper.name}"
            make = import_path(wrapper.name, f"env.wrappers.{index}")
            if inspect.isclass(make) and issubclass(make, gymnasium.Wrapper):
                raise CannotCombine(f"{what} must wrap a vector env, as those in gymnasium.wrappers.vector do.")
            env = _vector(call_path(wrapper.name, f"env.wrappers.{index}", {"env": env}, wrapper.args), what, count)
        if key := key_in_info(env.single_observation_space, settings):
            env = vector_with_called_masks(env, key)
        return Native(env, settings.id, step_limit, settings.action_bounds)
    except BaseException:
        env.close()
        raise


def with_options(native: Native, settings: EnvSettings) -> CheckedVectorEnv:
    """Apply the `env` options, so that each env gives what a plain one would under `wrappers.wrap`."""
    key = settings.action_mask or None
    env: CheckedVectorEnv = native
    if settings.reward:
        env = OwnRewards(env, RewardFunction(settings.reward))
    if key and key_in_info(env.single_observation_space, settings):
        env = MasksFromInfo(env, native, key)
    added = [key] if key and env.adds_mask else []
    if settings.action_repeat > 1:
        env = RepeatedActions(env, settings.action_repeat, key)
    if settings.pixels:
        env = Pixels(env, added)
    if settings.resize or settings.grayscale:
        env = TransformedImages(env, ImageOptions(env.single_observation_space, settings))
    if settings.frame_stack > 1:
        env = StackedFrames(env, settings.frame_stack, added)
    return env


def _vector(made: Any, what: str, count: int) -> VectorEnv:
    if is_parallel_env(made, what):
        raise InputError(f"{what} gives a PettingZoo env, which needs no env.vector. Remove that.")
    if not isinstance(made, VectorEnv):
        raise InputError(f"{what} must give a gymnasium.vector.VectorEnv, not {shape_of(made)}.")
    for name in ("single_observation_space", "single_action_space"):
        if not isinstance(getattr(made, name, None), gymnasium.Space):
            raise InputError(f"{what} must set self.{name} to a Gymnasium space.")
    if (found := getattr(made, "num_envs", None)) != count:
        raise InputError(f"{what} was asked for {count} envs, but its num_envs is {found}.")
    return made


def takes(creator: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(creator).bind_partial(**{name: None})
    except TypeError:
        return False
    return True


def _renders(creator: Callable[..., Any]) -> bool:
    """Whether it has the argument `render_mode`, by name or for a class that lists the mode."""
    listed = "rgb_array" in getattr(creator, "metadata", {}).get("render_modes", ())
    return "render_mode" in inspect.signature(creator).parameters or (listed and takes(creator, "render_mode"))
