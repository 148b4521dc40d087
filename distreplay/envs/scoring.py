"""Reading from a vector env's info what scores, curves and the replay need of each step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.scorer import said_success
from distreplay.core.values import BadValue
from distreplay.envs.vector.base import EnvFailed
from distreplay.envs.vector.info import column, given_by


def success_of(info: Mapping[str, Any], rows: np.ndarray, count: int) -> np.ndarray | None:
    """`said_success` of some `rows` of `count` envs."""
    return said_success(info, lambda key: _numbers(info, key, rows, count))


def stored_entry(
    info: Mapping[str, Any], name: str, rows: np.ndarray, count: int, shape: tuple[int, ...], dtype: Any
) -> np.ndarray:
    """Return an entry that each of `rows` must have given, with that shape."""
    given = given_by(info, name, count)[rows]
    if not given.all():
        missing = BadValue(f"The buffer stores info[{name!r}], but this step has no value for it.")
        raise EnvFailed(int(rows[given.argmin()])) from missing
    return column(info, name, rows, shape, dtype) if len(rows) else np.empty((0, *shape), dtype)


def _numbers(info: Mapping[str, Any], key: str, rows: np.ndarray, count: int) -> np.ndarray:
    given = given_by(info, key, count)[rows]
    values = np.full(len(rows), np.nan)
    if given.any():
        values[given] = column(info, key, rows[given], (), np.float64)
    return values
