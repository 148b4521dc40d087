"""`env.action_bounds`: the bounds within which an agent acts, in the place of a Box's own."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from distreplay.core.errors import InputError


def bounded(action: gymnasium.Space, bounds: Any) -> Box:
    """Return an action space with those bounds, which must lie within its own."""
    if not isinstance(action, Box) or action.dtype.kind != "f":
        raise InputError(f"env.action_bounds needs actions that are one Box of floats, but the env's are {action}.")
    if any(np.shape(end) not in ((), action.shape) for end in bounds):
        raise InputError(
            f"env.action_bounds must have one number, or a list of shape {action.shape} as the env's actions, for "
            f"each of low and high, not {list(bounds)}."
        )
    low, high = (np.full(action.shape, end, action.dtype) for end in bounds)
    if (low >= high).any():
        raise InputError(f"env.action_bounds is {list(bounds)}, but each low must be below its high.")
    if (low < action.low).any() or (high > action.high).any():
        raise InputError(f"env.action_bounds is {list(bounds)}, but the env takes only {action}. Narrow them.")
    return Box(low, high, dtype=action.dtype.type)


class BoundedActions(gymnasium.Wrapper):
    """Declares the bounds. It changes no action."""

    def __init__(self, env: gymnasium.Env, bounds: Any) -> None:
        super().__init__(env)
        self.action_space = bounded(env.action_space, bounds)
