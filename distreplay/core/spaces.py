"""Gymnasium spaces as plain data: a tree whose leaves are arrays, each named by a path.

A plain space has one leaf, named by the root (`obs` or `action`). The leaves of a Dict or Tuple are named
by their keys or positions, joined with `/`: `achieved_goal`, `arm/0`. An observation may also have leaves that
are not arrays, such as text. They can only be dropped.

A key that is an Enum is named by its value, and any other as `str` prints it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.values import BadValue, as_dtype, as_shape, require

_JSON_KEYS = (str, int, float, type(None))
_NAMED_KEYS = (Enum, tuple, bytes)  # whose names are the same in every process


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a space. `low` and `high` have its shape, and both are inclusive, for every kind."""

    kind: str  # box, discrete, multi_discrete or multi_binary; or, with the dtype object, a class name such as Text
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray

    @property
    def bounded(self) -> bool:
        """Whether all bounds are finite. Some envs write "unbounded" as the largest value of their dtype."""
        return bool((np.abs([self.low, self.high]) < 1e18).all())

    @property
    def is_array(self) -> bool:
        return self.dtype.kind != "O"

    def convert(self, label: str, value: Any, rows: tuple[int, ...] = (), start: int | None = None) -> np.ndarray:
        """Return a value, or `rows` of them, in this leaf's shape and dtype. It may share the value's memory.

        Raises BadValue if it is not finite, would change in the cast, or lies outside a leaf that is not a Box.
        `start` is the step of the first row, for the error.
        """
        array = as_dtype(label, as_shape(label, value, self.shape, rows), self.dtype, start)
        if self.kind != "box" and not (inside := (array >= self.low) & (array <= self.high)).all():
            require(label, array, inside, f"in its space, {self}", start)
        return array

    def as_actions(self, chosen: np.ndarray) -> np.ndarray:
        """Cast a policy's finite actions. For whole numbers and booleans it rounds, and keeps within a Box."""
        if self.dtype.kind != "f" and chosen.dtype != self.dtype:
            chosen = np.rint(chosen) if chosen.dtype.kind == "f" else chosen
            chosen = np.clip(chosen, self.low, self.high) if self.kind == "box" else chosen
        return chosen.astype(self.dtype)

    def __str__(self) -> str:
        if not self.is_array:
            return self.kind
        return f"{self.kind} {self.shape} {self.dtype} in [{self.low.min():g}, {self.high.max():g}]"


@dataclass(frozen=True)
class ActionMask:
    """Where an observation says which actions are legal."""

    key: str
    widths: dict[str, int]  # the flags in each leaf under that key, by path; of a stack, in its newest frame
    from_info: bool = False  # the env gives it in its info, and the run adds it to the observation


@dataclass(frozen=True)
class Space:
    """A space that needs no Gymnasium. `tree` is JSON, and equal trees mean equal spaces."""

    tree: dict[str, Any]
    root: str = "obs"
    action_mask: ActionMask | None = None  # of an action space

    @classmethod
    def of(cls, space: Any, root: str = "obs") -> Space:
        """Describe a Gymnasium space; a `Space` is returned as it is."""
        return space if isinstance(space, Space) else cls(_describe(space, root, root == "obs"), root)

    @cached_property
    def leaves(self) -> dict[str, Leaf]:
        found: dict[str, Leaf] = {}
        for path, (_, node) in self._routes.items():
            shape = tuple(node["shape"])
            low, high = (np.broadcast_to(np.array(node[end], dtype=float), shape) for end in ("low", "high"))
            found[path] = Leaf(node["kind"], shape, np.dtype(node["dtype"]), low, high)
        return found

    @property
    def non_arrays(self) -> list[str]:
        """The paths of the leaves that are not arrays, such as text."""
        return [path for path, leaf in self.leaves.items() if not leaf.is_array]

    def label(self, path: str) -> str:
        """Name a leaf for a message, as `obs` or `obs['camera']`."""
        return f"{self.root}[{path!r}]" if "items" in self.tree else self.root

    def convert(self, value: Any, rows: tuple[int, ...] = (), start: int | None = None) -> Any:
        """Apply `Leaf.convert` to each array of a nested value. A single number becomes a NumPy scalar."""
        flat = self.flatten(value)
        for path, leaf in self.leaves.items():
            if leaf.is_array:
                array = leaf.convert(self.label(path), flat[path], rows, start)
                flat[path] = array if array.ndim else array[()]
        return self.nest(flat)

    def flatten(self, value: Any) -> dict[str, Any]:
        """Return the leaves of a nested value by path. Keys that the space lacks are ignored."""
        flat = {}
        for path, (route, _) in self._routes.items():
            item = value
            for key in route:
                if isinstance(item, str | bytes) or not isinstance(item, Mapping | Sequence):
                    raise BadValue(
                        f"{self.root} must be nested like its space ({self}), but {path!r} leads into a "
                        f"{type(item).__name__}."
                    )
                try:
                    item = item[key]
                except (KeyError, IndexError, TypeError):
                    # A stored space has only the name of a key such as an Enum.
                    given = _keys_named(item, key_name(key))
                    if not given:
                        raise BadValue(f"{self.root} has no {path!r}; its space is {self}.") from None
                    item = item[given[0]]
            flat[path] = item
        return flat

    def nest(self, flat: Mapping[str, Any], prefix: str = "") -> Any:
        """The inverse of `flatten`, reading each leaf from `flat[prefix + path]`."""
        if "items" not in self.tree:
            return flat[prefix + self.root]
        if self._plain_keys:
            return {key: flat[prefix + path] for key, path in self._plain_keys}
        return _nest(self.tree, flat, prefix)

    @cached_property
    def _plain_keys(self) -> list[tuple[Any, str]]:
        """Each key with its path, if it is a Dict of leaves. That is quicker to nest."""
        items = [(key, child) for key, child in self.tree["items"] if child is not None]
        if self.tree["kind"] != "dict" or any("items" in child for _, child in items):
            return []
        return [(key, key_name(key)) for key, _ in items]

    def without(self, paths: Collection[str]) -> Space:
        """Return the space without some leaves or branches. A Tuple keeps None in the place of each.

        Raises InputError if it keeps a leaf that is not an array.
        """
        kept = Space(_prune(self.tree, set(paths), ""), self.root) if paths else self
        if others := kept.non_arrays:
            names = [path if re.fullmatch(r"[\w./-]+", path) else json.dumps(path) for path in others]
            raise InputError(
                f"{self.label(others[0])} is a {self.leaves[others[0]]}, which cannot be stored. To train on the other "
                f"leaves, set replay.storage: {{{', '.join(f'{name}: drop' for name in names)}}} in a config, or give "
                f"a buffer storage={dict.fromkeys(others, 'drop')}."
            )
        return kept

    def storable(self) -> Space:
        """Return the space with its name in the place of each key that JSON cannot hold. The paths stay the same.

        Raises InputError for a key that has no lasting name. An action cannot do with names, as an env must take it.
        """
        allowed = _JSON_KEYS if self.root == "action" else _JSON_KEYS + _NAMED_KEYS
        for route, _ in self._routes.values():
            for key in route:
                if not isinstance(key, allowed):
                    raise InputError(
                        f"The {self.root} space has the key {key!r}, which a file cannot hold. Use text or "
                        "whole numbers, or a StrEnum or an IntEnum."
                    )
        return replace(self, tree=_with_names(self.tree))

    def matches(self, other: Space) -> bool:
        """Whether the spaces are equal, ignoring the order of a Dict's keys and rounding in the bounds."""
        return self.leaves.keys() == other.leaves.keys() and all(
            (a.kind, a.shape, a.dtype) == (b.kind, b.shape, b.dtype) and np.allclose([a.low, a.high], [b.low, b.high])
            for a, b in ((leaf, other.leaves[path]) for path, leaf in self.leaves.items())
        )

    def to_gymnasium(self) -> Any:
        """Build the Gymnasium space of the arrays. `Discrete(1)` keeps the place of each part that a Tuple lacks."""
        return _rebuild(self.without(self.non_arrays).tree)

    def __str__(self) -> str:
        if "items" not in self.tree:
            return str(self.leaves[self.root])
        return "{" + ", ".join(f"{path}: {leaf}" for path, leaf in self.leaves.items()) + "}"

    @cached_property
    def _routes(self) -> dict[str, tuple[tuple[Any, ...], dict[str, Any]]]:
        routes: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {}

        def visit(node: dict[str, Any], route: tuple[Any, ...]) -> None:
            if "items" in node:
                for key, child in node["items"]:
                    if child is not None:
                        visit(child, (*route, key))
                return
            path = "/".join(map(key_name, route)) if route else self.root
            if path in routes:
                raise InputError(f"Two parts of the {self.root} space are both named {path!r}. Rename one.")
            routes[path] = route, node

        visit(self.tree, ())
        return routes


def key_name(key: Any) -> str:
    """Return the text that stands for a key of an observation or an info in configs, curves and files."""
    return str(key.value if isinstance(key, Enum) else key)


def _keys_named(value: Any, name: str) -> list[Any]:
    """List the keys of a mapping that go by this name in a stored space."""
    keys = value if isinstance(value, Mapping) else ()
    return [key for key in keys if isinstance(key, _NAMED_KEYS) and key_name(key) == name]


def _with_names(node: dict[str, Any]) -> dict[str, Any]:
    if "items" not in node:
        return node
    items = [
        [key if isinstance(key, _JSON_KEYS) else key_name(key), child and _with_names(child)]
        for key, child in node["items"]
    ]
    return {**node, "items": items}


def _describe(space: Any, name: str, is_obs: bool, nested: bool = False) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        kind, parts = ("dict", space.spaces.items()) if isinstance(space, spaces.Dict) else ("tuple", enumerate(space))
        items = [[_plain_key(key), _describe(part, f"{name}/{key}", is_obs, True)] for key, part in parts]
        return {"kind": kind, "items": items}
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        kind, low, high = "box", space.low, space.high
    elif isinstance(space, spaces.Discrete):
        kind, low, high = "discrete", space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        kind, low, high = "multi_discrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "multi_binary", 0, 1
    elif is_obs and nested and isinstance(space, spaces.Space):
        return {"kind": type(space).__name__, "shape": [], "dtype": "object", "low": "0.0", "high": "0.0"}
    else:
        raise InputError(
            f"{name} is a {type(space).__name__}, which cannot be stored. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary, or a Dict or Tuple of those."
        )
    return {
        "kind": kind,
        "shape": [int(n) for n in space.shape or ()],
        "dtype": np.dtype(space.dtype).name,
        "low": _bound(low),
        "high": _bound(high),
    }


def _plain_key(key: Any) -> Any:
    """Return a Dict's key as the `str` or `int` that equals it, if there is one. It may be NumPy's or an Enum's."""
    if isinstance(key, str):
        return str.__str__(key)
    return int(key) if isinstance(key, int | np.integer) else key


def _rebuild(node: dict[str, Any]) -> Any:
    from gymnasium import spaces

    if node["kind"] == "dict":
        return spaces.Dict([(key, _rebuild(child)) for key, child in node["items"] if child is not None])
    if node["kind"] == "tuple":
        return spaces.Tuple([spaces.Discrete(1) if child is None else _rebuild(child) for _, child in node["items"]])
    leaf = Space(node).leaves["obs"]
    dtype: Any = leaf.dtype
    low, high = leaf.low, leaf.high
    if leaf.dtype.kind in "iu":  # as a float, int64's largest value rounds up out of its range
        high = np.minimum(high, np.nextafter(2.0 ** (8 * dtype.itemsize - (dtype.kind == "i")), 0))
    low, high = low.astype(dtype), high.astype(dtype)
    if leaf.kind == "box":
        return spaces.Box(low, high, leaf.shape, dtype)
    if leaf.kind == "discrete":
        return spaces.Discrete(int(high - low + 1), start=int(low), dtype=dtype)
    if leaf.kind == "multi_discrete":
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
    return spaces.MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape)


def _bound(values: Any) -> Any:
    """Write bounds as text, which JSON can hold even when infinite. Bounds that are all equal become one value."""
    array = np.asarray(values, dtype=float)
    if array.size and (array == array.flat[0]).all():
        return repr(float(array.flat[0]))
    return array.astype(str).tolist()


def _nest(node: dict[str, Any], flat: Mapping[str, Any], prefix: str) -> Any:
    parts = {}
    for key, child in node["items"]:
        if child is not None:
            name = prefix + key_name(key)
            parts[key] = _nest(child, flat, name + "/") if "items" in child else flat[name]
    return parts if node["kind"] == "dict" else tuple(parts.get(key) for key, _ in node["items"])


def _prune(node: dict[str, Any], paths: set[str], prefix: str) -> dict[str, Any]:
    if "items" not in node:
        return node
    items = []
    for key, child in node["items"]:
        path = prefix + key_name(key)
        items.append([key, None if child is None or path in paths else _prune(child, paths, f"{path}/")])
    return {**node, "items": items}
