"""Checking that a user's env and wrappers keep to Gymnasium's interface."""

import inspect
from typing import Any

import gymnasium
import numpy as np

from distreplay.envs.settings import EnvSettings
from distreplay.errors import InputError
from distreplay.imports import shape_of
from distreplay.spaces import Space

RETURNS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}


def probe(env: gymnasium.Env, settings: EnvSettings) -> None:
    """Reset a user's env and take a step. If that fails, the error names the innermost wrapper or env that fails."""
    if ":" not in settings.id and not settings.id.startswith("python/") and not settings.wrappers:
        return
    fault, blamed = None, env
    while found := _fault(env):
        fault, blamed = found, env
        if not isinstance(env, gymnasium.Wrapper):
            break
        env = env.env
    if isinstance(fault, Exception):
        raise fault
    if fault:
        raise InputError(f"env.id {settings.id}: in {type(blamed).__module__}:{type(blamed).__name__}, {fault}.")


def _fault(env: gymnasium.Env) -> str | Exception | None:
    try:
        inspect.signature(env.reset).bind(seed=0, options=None)
    except TypeError:
        return "reset must take the arguments (*, seed=None, options=None)"
    try:
        return _check_result(env, "reset", env.reset(seed=0)) or _check_result(
            env, "step", env.step(env.action_space.sample())
        )
    except Exception as error:
        return error


def _check_result(env: gymnasium.Env, method: str, result: Any) -> str | None:
    names = RETURNS[method]
    if not isinstance(result, tuple | list) or len(result) != len(names):
        found = f"{len(result)} values" if isinstance(result, tuple) else shape_of(result)
        return f"{method} must return ({', '.join(names)}), not {found}"
    if not isinstance(result[-1], dict):
        return f"the info from {method} must be a dict, not {shape_of(result[-1])}"
    for name, value in zip(names[1:-1], result[1:-1], strict=True):
        if np.size(value) != 1 or value is None:
            return f"{name} must be one value, not {shape_of(value)}"
    try:
        space = Space.of(env.observation_space)
    except InputError:  # a wrapper may turn it into a space that can be stored
        return None
    for path, value in space.flatten(result[0]).items():
        if np.shape(value) != (shape := space.leaves[path].shape):
            return f"{method} must return {path} of shape {shape}, as its observation_space says, not {np.shape(value)}"
    return None
