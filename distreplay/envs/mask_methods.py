"""Action masks from a method, as sb3-contrib's envs give them. They are put into the info, and go on from there."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from distreplay.core.action_masks import WAY_OUT, as_flags
from distreplay.core.actions import ActionParts
from distreplay.core.errors import CannotCombine
from distreplay.core.spaces import Space
from distreplay.core.values import BadValue, check_result, from_torch
from distreplay.envs.action_mask import DEFAULT_KEY
from distreplay.envs.checked import is_implemented

DEFAULT_METHOD = "action_masks"
LABEL = "The result of its method for action masks"


def mask_method(env: Any, key: str, *arguments: Any) -> Callable[..., Any] | None:
    """Find the outermost method for masks that takes these arguments, on an env of any kind or on its wrappers.

    A property counts as a method that takes none.
    """
    return next((method for _, method in _methods(env, key, arguments)), None)


def vector_mask_method(env: VectorEnv, key: str) -> Callable[[], Any] | None:
    """Find a function that gives every env's mask: the vector env's own method, or a call of each copy's."""
    if method := mask_method(env, key):
        return method
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv) and mask_method(base.envs[0], key):
        return lambda: [mask_method(one, key)() for one in base.envs]  # type: ignore[misc]
    if isinstance(base, AsyncVectorEnv):
        with closing(base.env_fns[0]()) as copy:  # as it builds one itself, to look at
            return next((partial(base.call, name) for name, _ in _methods(copy, key, ())), None)
    return None


def team_mask_method(env: Any, key: str) -> Callable[[Any], Any] | None:
    """Find a function from an agent to its mask. The env's method takes the agent, or returns a dict by agent."""
    for owner in (env, env.unwrapped):
        if of_one := mask_method(owner, key, None):
            return of_one
        if of_all := mask_method(owner, key):
            return partial(_of_agent, of_all)
    return None


def called_flags(method: Callable[[], Any], parts: ActionParts, has_ended: bool) -> np.ndarray:
    """Call a method for a mask. It may fail after an episode's end, where sb3-contrib never calls it."""
    try:
        if (mask := method()) is None:
            raise BadValue(f"{LABEL} is None. Give a flag for each choice. {WAY_OUT}")
        return as_flags(LABEL, mask, parts)
    except Exception:
        if not has_ended:
            raise
    return np.zeros(parts.choices, np.int8)


def with_called_masks(env: gymnasium.Env, key: str) -> gymnasium.Env:
    """Have any method for masks fill `info[key]`."""
    method = mask_method(env, key)
    return CalledMasks(env, key, method) if method else env


def vector_with_called_masks(env: VectorEnv, key: str) -> VectorEnv:
    """The same for a vector env."""
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv) and not mask_method(env, key):  # each copy is asked before it is reset
        base.envs = [with_called_masks(one, key) for one in base.envs]
        return env
    method = vector_mask_method(env, key)
    if method and env.metadata.get("autoreset_mode") in (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value):
        raise CannotCombine(
            "This vector env resets in the step that ends an episode, so its method for action masks cannot give that "
            f"episode's last. Give it another autoreset mode, or put the masks into its observation. {WAY_OUT}"
        )
    return VectorCalledMasks(env, key, method) if method else env


class CalledMasks(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, key: str, method: Callable[[], Any]) -> None:
        super().__init__(env)
        self._key = key
        self._flags = partial(called_flags, method, ActionParts(Space.of(env.action_space, "action")))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, {**info, self._key: self._flags(False)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {**info, self._key: self._flags(terminated or truncated)}


class VectorCalledMasks(VectorWrapper):
    def __init__(self, env: VectorEnv, key: str, method: Callable[[], Any]) -> None:
        super().__init__(env)
        self._key = key
        self._method = method
        self._parts = ActionParts(Space.of(env.single_action_space, "action"))

    def reset(self, **arguments: Any) -> Any:
        return self._with_masks("reset", self.env.reset(**arguments))

    def step(self, actions: Any) -> Any:
        return self._with_masks("step", self.env.step(actions))

    def _with_masks(self, call: str, result: Any) -> tuple[Any, ...]:
        check_result(call, result)
        masks = from_torch(self._method())
        if len(masks) != self.num_envs:
            raise BadValue(f"{LABEL} must have a mask for each of {self.num_envs} envs, not {len(masks)}. {WAY_OUT}")
        if not isinstance(masks, np.ndarray):
            masks = np.array([as_flags(LABEL, one, self._parts) for one in masks])
        return *result[:-1], {**result[-1], self._key: masks, f"_{self._key}": np.ones(self.num_envs, bool)}


def _methods(env: Any, key: str, arguments: tuple[Any, ...]) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the methods for masks with their names, from the outside in."""
    for name in (DEFAULT_METHOD, key) if key == DEFAULT_KEY else (key,):
        method = _method(env, name)
        if method and _takes(method, arguments):
            yield name, method
    if isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield from _methods(env.env, key, arguments)


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    declared = getattr(type(env), name, None)
    if isinstance(declared, property):  # which may fail if it is read before a reset
        return (lambda: getattr(env, name)) if is_implemented(declared.fget) else None
    method = getattr(env, name, None)
    return method if is_implemented(method) else None


def _takes(method: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a compiled method has no signature
        pass
    return True


def _of_agent(method: Callable[[], Any], agent: Any) -> Any:
    masks = method()
    if not isinstance(masks, Mapping):
        raise BadValue(f"{LABEL} must be a dict by agent, unless it takes the agent as its argument. {WAY_OUT}")
    return masks[agent]
