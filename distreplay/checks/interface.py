"""After an env has failed in its first step, finding which of its layers breaks Gymnasium's interface."""

import inspect
import math
from typing import Any

import gymnasium
import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.imports import shape_of
from distreplay.core.spaces import Space
from distreplay.core.values import RESULTS, BadValue, check_result, from_torch, reshape_scalars
from distreplay.envs.action_mask import MaskFromInfo, MaskKey, fits, legal_sample, mask_in
from distreplay.envs.checked import Checked
from distreplay.envs.settings import EnvSettings


def name_the_fault(env: gymnasium.Env, settings: EnvSettings) -> None:
    """Reset and step each layer, from the outside in. Raise an error that names the innermost one that fails."""
    fault = None
    blamed = env
    while found := _fault(env, settings.action_mask):
        fault = found
        blamed = env
        if not isinstance(env, gymnasium.Wrapper):
            break
        env = env.env
    if isinstance(fault, Exception) and (not isinstance(fault, BadValue) or fault.summary):
        return  # no fault of the interface, so the error of the first step says it best
    if isinstance(blamed, MaskFromInfo):
        return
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
        first = env.reset(seed=0)
        if fault := _check_result(env, "reset", first):
            return fault
        mask = mask_in(mask_key, *first)
        if (mask is not None or mask_key) and not fits(env.action_space, mask):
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
