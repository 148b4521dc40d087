"""Reading a vector env's info. An entry has a value for each env, and any `_name` says which envs gave `name`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.values import BadValue, as_dtype, as_numbers, from_torch, number_or_nan, reshape_scalars
from distreplay.envs.info_keys import with_text_keys
from distreplay.envs.vector.base import EnvFailed, rows_of


def given_by(info: Mapping[str, Any], name: str, count: int) -> np.ndarray:
    """Return for each of `count` envs whether it gave the entry `name`."""
    if (values := info.get(name)) is None:
        return np.zeros(count, bool)
    if np.shape(values)[:1] != (count,):
        raise BadValue(
            f"info[{name!r}] must have a value for each of {count} envs, not shape {tuple(np.shape(values))}."
        )
    given = np.array(from_torch(info[f"_{name}"]), bool) if _is_mask(info, f"_{name}") else np.ones(count, bool)
    return given & [value is not None for value in values] if _holds_objects(values) else given


def column(info: Mapping[str, Any], name: str, envs: np.ndarray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return a new array of the values that `envs` gave for `name`, checked to fit that shape and dtype."""
    label = f"info[{name!r}]"
    values = info[name]

    def convert(value: Any, rows: tuple[int, ...]) -> np.ndarray:
        array = reshape_scalars(as_numbers(label, value), shape, rows)
        if array.shape != rows + shape:
            raise BadValue(f"{label} must have shape {shape}, not {array.shape[len(rows) :]}.")
        return as_dtype(label, array, np.dtype(dtype))

    if not _holds_objects(values):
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
    if not _holds_objects(values) and values.dtype.kind in "biuf" and values.size == len(values):
        return values.ravel()[envs].astype(float)
    return np.array([number_or_nan(values[i]) for i in envs.tolist()])


def with_final(info: Mapping[str, Any], ended: np.ndarray) -> Mapping[str, Any]:
    """Return the info of a same-step autoreset, with the entries of any `final_info` for the envs that `ended`."""
    if (final := info.get("final_info")) is None:
        return {name: values for name, values in info.items() if name not in ("final_obs", "_final_obs")}
    if not isinstance(final, Mapping):
        raise BadValue(f"info['final_info'] must be a dict with a value for each env, not a {type(final).__name__}.")
    return _merged(info, with_text_keys(final), ended)


def _merged(info: Mapping[str, Any], final: Mapping[str, Any], ended: np.ndarray) -> dict[str, Any]:
    count = len(ended)
    merged: dict[str, Any] = {}
    for name in {**info, **final}:
        sources = [source for source in (info, final) if name in source]
        if any(_is_mask(source, name) for source in sources) or name in ("final_obs", "final_info"):
            continue
        if all(isinstance(source[name], Mapping) for source in sources):
            merged[name] = _merged(info.get(name, {}), final.get(name, {}), ended)
            continue
        if not all(np.shape(source[name])[:1] == ended.shape for source in sources):
            continue
        first = np.asarray(from_torch(sources[0][name]))
        last = np.asarray(from_torch(sources[-1][name]))
        if first.shape == last.shape:
            merged[name] = np.where(ended.reshape(-1, *[1] * (last.ndim - 1)), last, first)
            given = np.where(ended, given_by(final, name, count), given_by(info, name, count))
            merged.setdefault(f"_{name}", given)
    return merged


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
        elif isinstance(values, list | tuple) or np.shape(values):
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


def _holds_objects(values: Any) -> bool:
    return isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object)
