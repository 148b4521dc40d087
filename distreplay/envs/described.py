"""`env.spaces`: the spaces of a run that has no env, and a stand-in from which the start-up checks read them."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from distreplay.core.errors import InputError

MAX_VALUES = 100_000_000  # in one array
_BOX_KEYS = {"shape", "low", "high", "dtype"}


class Described(gymnasium.Env):
    """Its observations are random, so no step of it is ever stored."""

    def __init__(self, obs: Any, action: Any) -> None:
        self.observation_space = _space("env.spaces.obs", obs)
        self.action_space = _space("env.spaces.action", action)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.observation_space.sample(), 0.0, False, False, {}


def stand_in(described: dict[str, Any]) -> EnvSpec:
    return EnvSpec("env.spaces", f"{__name__}:Described", disable_env_checker=True, kwargs=described)


def _space(key: str, given: Any) -> gymnasium.Space:
    if not isinstance(given, Mapping) or not given:
        raise InputError(f"{key} must be such as {{shape: [3], low: -1, high: 1}} or {{n: 4}}, or have keys that are.")
    if all(isinstance(part, Mapping) for part in given.values()):
        return spaces.Dict([(str(name), _space(f"{key}.{name}", part)) for name, part in given.items()])
    if given.keys() != {"n"} and not given.keys() <= _BOX_KEYS:
        raise InputError(f"{key} has {', '.join(map(str, given))}. Give n alone, or shape, low, high and dtype.")
    try:
        if "n" not in given:
            return _box(**given)
        if (sizes := np.array(given["n"])).dtype.kind != "i" or not 0 < sizes.min() <= sizes.sum() <= MAX_VALUES:
            raise ValueError(f"n must be a whole number from 1 to {MAX_VALUES:,}, or a list of them")
        return spaces.MultiDiscrete(sizes) if sizes.ndim else spaces.Discrete(int(sizes))
    except (ValueError, TypeError, AssertionError) as error:
        raise InputError(f"{key} is not a space: {str(error).rstrip('.')}.") from None


def _box(shape: Any = None, low: Any = None, high: Any = None, dtype: str = "float32") -> spaces.Box:
    kind = np.dtype(dtype)
    least, most = (-np.inf, np.inf) if kind.kind == "f" else (np.iinfo(kind).min, np.iinfo(kind).max)
    low = np.array(least if low is None else low, float)
    high = np.array(most if high is None else high, float)
    shape = np.broadcast_shapes(low.shape, high.shape) if shape is None else np.broadcast_shapes(shape)
    if not shape or not 0 < np.prod(shape, dtype=float) <= MAX_VALUES:
        raise ValueError(f"it needs a shape of 1 to {MAX_VALUES:,} values, or a list of bounds")
    low, high = (np.broadcast_to(end, shape).astype(kind) for end in (low, high))
    return spaces.Box(low, high, dtype=kind)
