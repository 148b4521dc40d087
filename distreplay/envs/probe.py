"""Checking that a user's env and wrappers keep to Gymnasium's interface."""

import inspect
import math
from typing import Any

import gymnasium
import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.imports import shape_of
from distreplay.core.spaces import Space
from distreplay.core.values import RESULTS, BadValue, check_result, from_torch, reshape_scalars
from distreplay.envs.action_mask import MaskKey, fits, legal_sample, mask_in
from distreplay.envs.checked import Checked
from distreplay.envs.settings import EnvSettings


def probe(env: gymnasium.Env, settings: EnvSettings) -> None:
    """Reset a user's env and take a step. If that fails, the error names the innermost wrapper or env that fails."""
    if ":" not in settings.id and not settings.id.startswith("python/") and not (settings.wrappers or settings.reward):
        return
    fault, blamed = None, env
    while found := _fault(env, settings.action_mask):
        fault, blamed = found, env
        if not isinstance(env, gymnasium.Wrapper):
            break
        env = env.env
    if isinstance(fault, Exception) and (not isinstance(fault, BadValue) or fault.summary):
        raise fault
    if fault:
        if isinstance(blamed, Checked):
            blamed = blamed.env
        where = f"{type(blamed).__module__}:{type(blamed).__name__}"
        raise InputError(f"env.id {settings.id}: in {where}, {str(fault).removesuffix('.')}.")


def _fault(env: gymnasium.Env, mask_key: MaskKey) -> str | Exception | None:
    try:
        inspect.signature(env.reset).bind(seed=0, options=None)
    except TypeError:
        return "reset must take the arguments (*, seed=None, options=None)"
    try:
        if fault := _check_result(env, "reset", first := env.reset(seed=0)):
            return fault
        if ((mask := mask_in(mask_key, *first)) is not None or mask_key) and not fits(env.action_space, mask):
            return None  # no step is known to be legal, and the mask has a check of its own
        return _check_result(env, "step", env.step(legal_sample(env.action_space, mask)))
    except Exception as error:
        return error


def _check_result(env: gymnasium.Env, method: str, result: Any) -> str | None:
    check_result(method, result)
    for name, value in zip(RESULTS[method][1:-1], result[1:-1], strict=True):
        if value is None or math.prod(np.shape(value)) != 1:
            return f"{name} must be one value, not {shape_of(value)}"
    try:
        space = Space.of(env.observation_space)
    except InputError:  # a wrapper may turn it into a space that can be stored
        return None
    for path, value in space.flatten(result[0]).items():
        if not (leaf := space.leaves[path]).is_array:
            continue
        if (found := reshape_scalars(np.asarray(from_torch(value)), leaf.shape).shape) != leaf.shape:
            return f"{method} must return {path} of shape {leaf.shape}, as its observation_space says, not {found}"
    return None
