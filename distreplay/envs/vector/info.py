"""Reading a vector env's info. An entry has a value for each env, and any `_name` says which envs gave `name`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.values import BadValue, as_dtype, as_numbers, from_torch, number_or_nan, reshape_scalars
from distreplay.envs.info_keys import FINAL_OBS_KEYS, with_text_keys
from distreplay.envs.vector.base import EnvFailed, rows_of

_FINAL_KEYS = frozenset(mark + key for key in (*FINAL_OBS_KEYS, "final_info") for mark in ("", "_"))


def as_columns(label: str, infos: Any, count: int) -> dict[str, np.ndarray]:
    """Turn a list with each env's dict, or None, into one dict. An entry has None where an env did not give it."""
    if len(infos) != count or not all(info is None or isinstance(info, Mapping) for info in infos):
        raise BadValue(f"{label} must be a dict, or a list with a dict for each of {count} envs.")
    columns: dict[str, np.ndarray] = {}
    for env, info in enumerate(infos):
        for name, value in with_text_keys(info or {}).items():
            if name not in columns:
                columns[name] = np.full(count, None)
            columns[name][env] = value
    return columns


def given_by(info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    """Return for each of `count` envs whether it gave the entry `name`."""
    if (values := info.get(name)) is None:
        return np.zeros(count, bool)
    if _length(values) != count:
        found = f"{len(values)} values" if holds_objects(values) else f"shape {tuple(np.shape(values))}"
        raise BadValue(f"info[{name!r}] must have a value for each of {count} envs, not {found}.")
    given = flagged(info, name, count)
    return given & [value is not None for value in values] if holds_objects(values) else given


def flagged(info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    """Return what `_name` says of each of `count` envs, or true for all if there is none."""
    if _is_mask(info, f"_{name}"):
        return np.array(from_torch(info[f"_{name}"]), bool).reshape(count)
    return np.ones(count, bool)


def column(info: Mapping[str, Any], name: str, envs: np.ndarray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return a new array of the values that `envs` gave for `name`, checked to fit that shape and dtype."""
    label = f"info[{name!r}]"
    values = info[name]

    def convert(value: Any, rows: tuple[int, ...]) -> np.ndarray:
        array = reshape_scalars(as_numbers(label, value), shape, rows)
        if array.shape != rows + shape:
            raise BadValue(f"{label} must have shape {shape}, not {array.shape[len(rows) :]}.")
        return as_dtype(label, array, np.dtype(dtype))

    if not holds_objects(values):
        with rows_of(envs):
            return convert(as_numbers(label, values)[envs], envs.shape)
    converted = np.empty((len(envs), *shape), dtype)
    for row, i in enumerate(envs.tolist()):
        try:
            converted[row] = convert(values[i], ())
        except BadValue as error:
            raise EnvFailed(i) from error
    return converted


def numbers(info: Mapping[str, Any], name: str, envs: np.ndarray) -> np.ndarray:
    """Return the values that `envs` gave for `name` as floats, with NaN for any that is not one number."""
    values = from_torch(info[name])
    if not holds_objects(values) and values.dtype.kind in "biuf" and values.size == len(values):
        return values.ravel()[envs].astype(float)
    return np.array([number_or_nan(values[i]) for i in envs.tolist()])


def with_final(info: Mapping[str, Any], ended: np.ndarray) -> Mapping[str, Any]:
    """Return the info of a same-step autoreset, with the entries of any `final_info` for the envs that `ended`."""
    final = info.get("final_info")
    own = {name: values for name, values in info.items() if name not in _FINAL_KEYS}
    if final is None:
        return own
    if holds_objects(final):
        final = as_columns("info['final_info']", final, len(ended))
    if not isinstance(final, Mapping):
        raise BadValue(f"info['final_info'] must be a dict with a value for each env, not a {type(final).__name__}.")
    return _merged(own, with_text_keys(final), ended)


def _merged(info: Mapping[str, Any], final: Mapping[str, Any], ended: np.ndarray) -> dict[str, Any]:
    count = len(ended)
    merged: dict[str, Any] = {}
    for name in {**info, **final}:
        if _is_mask(info, name) or _is_mask(final, name):
            continue
        values = [from_torch(source[name]) for source in (info, final) if name in source]
        if all(isinstance(value, Mapping) for value in values):
            merged[name] = _merged(info.get(name, {}), final.get(name, {}), ended)
        elif all(_is_batch(value, count) for value in values) and values[0].shape == values[-1].shape:
            merged[name] = np.where(ended.reshape(-1, *[1] * (values[0].ndim - 1)), values[-1], values[0])
            given = np.where(ended, given_by(final, name, count), given_by(info, name, count))
            merged.setdefault(f"_{name}", given)
        else:
            merged[name] = np.where(ended, _objects(final, name, count), _objects(info, name, count))
    return merged


def _objects(info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    """One entry as an array of objects, with None for the envs that did not give it."""
    entry = {key: info[key] for key in (name, f"_{name}") if key in info}
    return as_columns(name, of_envs(entry, list(range(count))), count).get(name, np.full(count, None))


def of_env(info: Mapping[str, Any], env: int) -> dict[str, Any]:
    """Return the entries that one env gave, as a plain env's info."""
    return of_envs(info, [env])[0]


def of_envs(info: Mapping[str, Any], envs: list[int]) -> list[dict[str, Any]]:
    """`of_env` for each of some envs."""
    infos: list[dict[str, Any]] = [{} for _ in envs]
    for name, values in info.items():
        if _is_mask(info, name):
            continue
        if isinstance(values, Mapping):
            own = of_envs(values, envs)
        elif _length(values) > max(envs, default=0):
            values = from_torch(values)
            own = [values[env] for env in envs]
        else:
            continue
        given = from_torch(info[f"_{name}"]) if _is_mask(info, f"_{name}") else None
        for entries, env, value in zip(infos, envs, own, strict=True):
            if value is not None and (given is None or given[env]):
                entries[name] = value
    return infos


def _is_mask(info: Mapping[str, Any], name: Any) -> bool:
    """Whether an entry says which envs gave another. One such as `_step` may instead be the env's own."""
    if not isinstance(name, str) or not name.startswith("_") or name not in info or name[1:] not in info:
        return False
    values = np.asarray(from_torch(info[name]))
    return values.dtype == bool or (values.dtype.kind in "iu" and bool(np.isin(values, (0, 1)).all()))


def _length(values: Any) -> int:
    """The rows in an entry. A single value has none."""
    return len(values) if isinstance(values, list | tuple) or np.shape(values) else 0


def _is_batch(values: Any, count: int) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and _length(values) == count


def holds_objects(values: Any) -> bool:
    return isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object)
