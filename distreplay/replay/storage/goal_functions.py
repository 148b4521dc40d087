"""Calling a user's reward or termination function on many rows, whether or not it takes batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from distreplay.errors import InputError


class RowFunction:
    """Wraps a user's function so that it returns one float a row. Arguments are nested arrays, rows first."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._takes_batches: bool | None = None

    def __call__(self, count: int, *args: Any) -> np.ndarray:
        if self._takes_batches is None:
            self._takes_batches = self._probe(count, args)
        values = self._batched(count, args) if self._takes_batches else None
        if values is None:
            values = np.array([self._single(take(args, row)) for row in range(count)])
        if not np.isfinite(values).all():
            raise InputError(f"{self._name} returned {values[~np.isfinite(values)][0]}; it must be finite.")
        return values

    def _probe(self, count: int, args: tuple) -> bool:
        """Return whether it takes batches. The trial's size differs from every other axis, so no wrong axis passes."""
        axes = {n for array in _arrays(args) for n in array.shape[1:]}
        size = next(n for n in range(2, len(axes) + 3) if n not in axes)
        try:
            return self._batched(size, take(args, np.arange(size) % count)) is not None
        except Exception:  # written for one row; a real fault shows again when it is called that way
            return False

    def _batched(self, count: int, args: tuple) -> np.ndarray | None:
        values = np.asarray(self._function(*args), np.float64)
        return values.reshape(count) if values.shape in ((count,), (count, 1)) else None

    def _single(self, args: tuple) -> float:
        answer = self._function(*args)
        if isinstance(answer, bool | int | float | np.generic):
            return float(answer)
        if answer is None or np.size(answer) != 1:
            raise InputError(f"{self._name} must return one number for one row, not {answer!r}.")
        return float(np.asarray(answer).item())


def take(value: Any, rows: int | np.ndarray) -> Any:
    """Index the first axis of every array in a nested value."""
    if isinstance(value, tuple):
        return tuple([take(item, rows) for item in value])
    if not isinstance(value, np.ndarray) and isinstance(value, Mapping):  # the first test is much the quicker
        return {key: take(item, rows) for key, item in value.items()}
    return None if value is None else value[rows]  # None stands for a dropped part of a Tuple


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    elif value is not None:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays(item)
