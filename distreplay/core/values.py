"""Converting what an env or a user gives (lists, tensors, scalars in arrays) to NumPy, and checking it.

Rollout workers, policies, the buffer's writer and datasets all convert with these functions, so they take the same
values. `label` is the field's name for an error, such as `obs['camera']`.
"""

import math
from collections.abc import Mapping
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np

from distreplay.core.errors import InputError

RESULTS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}
_NUMBERS = (float, int, np.bool_, Real)  # Real is the slow test
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_ONE_THREAD = 10_000  # values, beyond which OpenBLAS wakes its threads. On a busy machine that takes milliseconds.

# While it is true, a finite number that float32 cannot hold becomes the largest that it can, and is no error. It is
# for workers, which go on to set absurd readings aside, and for their start-up checks.
saturating = ContextVar("saturating", default=False)


class BadValue(InputError):
    """An observation, action, reward, flag or info that cannot be used."""

    summary: str | None = None  # the value and its field, as in "NaN in obs", where that says all
    row: int | None = None  # of a bad number, its index on the first axis


def from_torch(value: Any) -> Any:
    """Turn a tensor on any device into an array. Anything else is returned as it is."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()


def as_numbers(label: str, value: Any) -> np.ndarray:
    """Return the value as an array of numbers or booleans. It may share the value's memory."""
    try:
        array = value if type(value) is np.ndarray else np.asarray(_without_tensors(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadValue(f"{label} is not an array with one shape for all steps: {error}") from None
    if array.dtype.kind not in "biuf":
        raise BadValue(f"{label} must hold numbers, not {f'{array.dtype} values' if array.ndim else repr(value)}.")
    return array


def reshape_scalars(array: np.ndarray, shape: tuple[int, ...], rows: tuple[int, ...] = ()) -> np.ndarray:
    """Where `shape` holds one number, add or remove axes of length 1 to reach `rows + shape`. Others are unchanged."""
    if array.shape[: len(rows)] == rows and math.prod(array.shape[len(rows) :]) == 1 == math.prod(shape):
        return array.reshape(rows + shape)
    return array


def as_shape(label: str, value: Any, shape: tuple[int, ...], rows: tuple[int, ...] = ()) -> np.ndarray:
    """Return the value as an array of shape `rows + shape`."""
    array = as_numbers(label, value)
    if array.shape != rows + shape and (array := reshape_scalars(array, shape, rows)).shape != rows + shape:
        raise BadValue(f"{label} must have shape {rows + shape}, not {array.shape}.")
    return array


def as_dtype(label: str, array: np.ndarray, dtype: np.dtype, start: int | None = None) -> np.ndarray:
    """Cast a finite array, unless that would lose anything but float precision. `start` is as in `require`."""
    if array.dtype == _FLOAT64 and dtype == _FLOAT32 and sum_of_squares(array) < float(_LARGEST_FLOAT32) ** 2:
        return array.astype(dtype)  # the usual cast, with one check
    if not all_finite(array):
        require(label, array, np.isfinite(array), "finite", start)
    if array.dtype == dtype:
        return array
    if array.dtype == _FLOAT64 and dtype == _FLOAT32 and saturating.get():
        return np.asarray(array.clip(-_LARGEST_FLOAT32, _LARGEST_FLOAT32), dtype)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if not np.can_cast(array.dtype, dtype):
        require(label, array, np.isfinite(cast) if dtype.kind == "f" else cast == array, dtype, start)
    return cast


def sum_of_squares(values: np.ndarray) -> float:
    """Of an array of floats. It is one pass with no temporary, and so the quickest bound on their sizes."""
    if values.size <= _ONE_THREAD:
        return float(np.vdot(values, values))
    flat = values.reshape(-1)
    rest = flat.size % _ONE_THREAD
    blocks = flat[rest:].reshape(-1, _ONE_THREAD)
    with np.errstate(all="ignore"):
        return sum_of_squares(flat[:rest]) + float(np.vecdot(blocks, blocks).sum(dtype=np.float64))


def all_finite(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return True
    return (values.itemsize >= 4 and sum_of_squares(values) < math.inf) or all_true(np.isfinite(values))


def all_true(flags: np.ndarray) -> bool:
    """The same as `flags.all()`, in a third of the time for a small array."""
    return np.count_nonzero(flags) == flags.size


def require(label: str, array: np.ndarray, good: np.ndarray, wanted: str | np.dtype, start: int | None = None) -> None:
    """Raise BadValue for the first value that is not `good`. With `start`, the rows are steps from that one on."""
    if all_true(good):
        return
    at = tuple(np.argwhere(~good)[0])
    step = "" if start is None else f" at step {start + at[0]}"
    wanted = wanted if isinstance(wanted, str) else f"a {wanted} value"
    error = BadValue(f"{label} is {array[at]}{step}; it must be {wanted}.")
    error.row = int(at[0]) if at else None
    if not np.isfinite(array[at]):
        error.summary = f"{str(array[at]).replace('nan', 'NaN')} in {label}"
    raise error


def as_number(label: str, value: Any) -> float:
    """Return a reward or other single value as a float that float32 can hold."""
    if isinstance(value, _NUMBERS) and abs(number := float(value)) <= _LARGEST_FLOAT32:
        return number
    array = as_shape(label, value, ())
    as_dtype(label, array, _FLOAT32)
    return float(array)


def number_or_nan(value: Any) -> float:
    try:
        return as_number("", value)
    except BadValue:
        return math.nan


def as_flag(label: str, value: Any) -> bool:
    """Return a flag as a bool. A count, such as a sum of flags, is true unless it is 0."""
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    array = np.asarray(from_torch(value), object)
    found = array.item() if array.size == 1 else None
    if not isinstance(found, Real | np.bool_) or not (float(found).is_integer() and float(found) >= 0):
        raise BadValue(f"{label} must be one bool, not {value!r}.")
    return bool(found)


def check_result(method: str, result: Any) -> None:
    """Check that an env's `reset` or `step` returned the right number of values, with a dict last."""
    names = RESULTS[method]
    if not isinstance(result, tuple | list) or len(result) != len(names):
        found = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise BadValue(f"{method} must return ({', '.join(names)}), not {found}.")
    if type(result[-1]) is not dict and not isinstance(result[-1], Mapping):
        raise BadValue(f"the info from {method} must be a dict, not a {type(result[-1]).__name__}.")


def _without_tensors(value: Any) -> Any:
    """Convert a tensor, or a list of them."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return [from_torch(item) for item in value]
    return from_torch(value)
