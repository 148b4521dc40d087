"""The rule for an absurd reading: a finite number so large that it can only be a fault, such as a sensor's 3.4e38.

One such number in the replay turns a learner NaN, or flattens a normaliser for good. Many envs declare their bounds
loosely, so the limit lies far outside them:

    bounds            an observation is absurd from
    -1..1             1e5
    0..50             5e5
    -1e4..1e4         1e8
    none              1e8, as is a reward
    0..1e10           1e11

An action is absurd from a thousand times its bound. Bounds that are the range of the dtype count as none.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.spaces import Leaf, Space
from distreplay.core.values import BadValue, all_true, sum_of_squares

LIMIT = 1e8  # where no bound says otherwise
OBS_RULE = 1e4, 1e5  # times its bound, and the least size, from which an observation is absurd if that is under LIMIT
ACTION_RULE = 1e3, 1e3
LEAST_FACTOR = 10  # times its bound, below which no value is absurd
NO_BOUND = 1e18  # a bound from here on stands for infinity


class AbsurdReading(BadValue):
    """`row` is its index on the first axis, where the values have a row for each step or env."""


class ReadingLimits:
    """Finds absurd readings in the leaves of an observation or an action, given by path.

    Each array has its leaf's shape, or one more axis in front. Leaves that the space lacks are not looked at.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._limits: dict[str, np.ndarray] = {}
        factor, least = ACTION_RULE if space.root == "action" else OBS_RULE
        for path, leaf in space.leaves.items():
            if leaf.kind == "box" and leaf.low.size:
                limits = _limits_of(leaf, factor, least)
                if limits.min() <= _largest(leaf.dtype):
                    self._limits[path] = limits
        self._least = {path: float(limits.min()) for path, limits in self._limits.items()}

    @property
    def paths(self) -> list[str]:
        """The leaves whose dtypes can hold an absurd reading."""
        return list(self._limits)

    def check(self, leaves: Mapping[str, np.ndarray], start: int | None = None) -> None:
        """Raise `AbsurdReading` for the first one. With `start`, the rows are steps from that one on."""
        for error in self.find(leaves, start):
            raise error

    def find(self, leaves: Mapping[str, np.ndarray], start: int | None = None) -> list[AbsurdReading]:
        """Return one error for each row of each leaf that holds an absurd reading, in the order of the rows."""
        found: list[AbsurdReading] = []
        for path, least in self._least.items():
            if not _all_within(leaves[path], least):
                advice = "If such values are real, give the space bounds that hold them."
                found += _errors(self._space.label(path), leaves[path], self._limits[path], start, advice)
        if found:
            found.sort(key=lambda error: error.row or 0)
        return found


def check_reward(reward: Any, start: int | None = None) -> None:
    """Raise `AbsurdReading` for an absurd reward, or for the first among an array of them."""
    for error in find_absurd_rewards(np.asarray(reward), start):
        raise error


def find_absurd_rewards(rewards: np.ndarray, start: int | None = None) -> list[AbsurdReading]:
    is_sound = abs(rewards.item()) < LIMIT if rewards.size == 1 else _all_within(rewards, LIMIT)
    if is_sound:
        return []
    return _errors("reward", rewards, np.array(LIMIT), start, "If such rewards are real, scale them down.")


def _all_within(values: np.ndarray, limit: float) -> bool:
    """The quick test that nearly every step passes."""
    if values.dtype.char in "fd":
        return sum_of_squares(values) < limit * limit or all_true(np.abs(values) < limit)
    return not values.size or (-limit < float(values.min()) and float(values.max()) < limit)


def _errors(label: str, values: np.ndarray, limits: np.ndarray, start: int | None, advice: str) -> list[AbsurdReading]:
    has_rows = values.ndim > limits.ndim
    rows = np.reshape(values, (-1, limits.size)).astype(float)
    absurd = np.abs(rows) >= limits.reshape(-1)
    errors = []
    for row in np.flatnonzero(absurd.any(1)).tolist():
        element = int(absurd[row].argmax())
        index = [int(i) for i in np.unravel_index(element, limits.shape)]
        name = f"{label}{index}" if limits.size > 1 else label
        step = "" if start is None else f" at step {start + row}"
        error = AbsurdReading(
            f"{name} is {rows[row, element]:.3g}{step}, which is absurd: "
            f"its size must be under {limits.flat[element]:.3g}. {advice}"
        )
        error.row = row if has_rows else None
        errors.append(error)
    return errors


def _limits_of(leaf: Leaf, factor: float, least: float) -> np.ndarray:
    """For each element, the size from which it is absurd."""
    sizes = np.abs([leaf.low, leaf.high])
    is_open = sizes >= min(NO_BOUND, _largest(leaf.dtype))
    bound = np.where(is_open, 0, sizes).max(0)
    usual = np.where(is_open.any(0), LIMIT, np.clip(factor * bound, least, LIMIT))
    return np.asarray(np.maximum(usual, LEAST_FACTOR * bound))


def _largest(dtype: np.dtype) -> float:
    if dtype.kind == "b":
        return 1.0
    return float(np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max)
