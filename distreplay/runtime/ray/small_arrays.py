"""Small arrays as plain bytes, since Ray's zero-copy path costs more for each than copying it does."""

from typing import Any

import numpy as np

MAX_BYTES = 32_768


class _AsBytes:
    """Arrives as a read-only array, as any array does through Ray."""

    __slots__ = ("array",)

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray, (self.array.shape, self.array.dtype.str, self.array.tobytes())


def inline_small_arrays(value: Any) -> Any:
    """Mark the small arrays of numbers in nested tuples, lists and dicts to be sent as bytes."""
    kind = type(value)
    if kind is np.ndarray:
        return _AsBytes(value) if value.nbytes <= MAX_BYTES and value.dtype.kind in "biuf" else value
    if kind is tuple or kind is list:
        return kind(map(inline_small_arrays, value))
    if kind is dict:
        return {key: inline_small_arrays(item) for key, item in value.items()}
    return value
