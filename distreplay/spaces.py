"""Gymnasium spaces as plain data: a tree whose leaves are arrays, each named by a path.

A plain space has one leaf, named by the root (`obs` or `action`). The leaves of a Dict or Tuple are named
by their keys or positions, joined with `/`: `achieved_goal`, `arm/0`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from distreplay.errors import InputError


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a space. `low` and `high` have its shape, and both are inclusive, for every kind."""

    kind: str  # box, discrete, multi_discrete or multi_binary
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray

    @property
    def bounded(self) -> bool:
        """Whether all bounds are finite. Some envs write "unbounded" as the largest value of their dtype."""
        return bool((np.abs([self.low, self.high]) < 1e18).all())

    def __str__(self) -> str:
        return f"{self.kind} {self.shape} {self.dtype} in [{self.low.min():g}, {self.high.max():g}]"


@dataclass(frozen=True)
class Space:
    """A space that needs no Gymnasium. `tree` is JSON, and equal trees mean equal spaces."""

    tree: dict[str, Any]
    root: str = "obs"

    @classmethod
    def of(cls, space: Any, root: str = "obs") -> Space:
        """Describe a Gymnasium space; a `Space` is returned as it is."""
        return space if isinstance(space, Space) else cls(_describe(space, root), root)

    @cached_property
    def leaves(self) -> dict[str, Leaf]:
        found: dict[str, Leaf] = {}
        for path, (_, node) in self._routes.items():
            shape = tuple(node["shape"])
            low, high = (np.broadcast_to(np.array(node[end], dtype=float), shape) for end in ("low", "high"))
            found[path] = Leaf(node["kind"], shape, np.dtype(node["dtype"]), low, high)
        return found

    def flatten(self, value: Any) -> dict[str, Any]:
        """Return the leaves of a nested value by path. Keys that the space lacks are ignored."""
        flat = {}
        for path, (route, _) in self._routes.items():
            item = value
            for key in route:
                if isinstance(item, str | bytes) or not isinstance(item, Mapping | Sequence):
                    raise InputError(
                        f"{self.root} must be nested like its space ({self}), but {path!r} leads into a "
                        f"{type(item).__name__}."
                    )
                try:
                    item = item[key]
                except (KeyError, IndexError, TypeError):
                    raise InputError(f"{self.root} has no {path!r}; its space is {self}.") from None
            flat[path] = item
        return flat

    def nest(self, flat: Mapping[str, Any], prefix: str = "") -> Any:
        """The inverse of `flatten`, reading each leaf from `flat[prefix + path]`."""
        if "items" not in self.tree:
            return flat[prefix + self.root]
        return _nest(self.tree, flat, prefix)

    def without(self, paths: Collection[str]) -> Space:
        """Return the space without some leaves or branches. A Tuple keeps None in the place of each."""
        return Space(_prune(self.tree, set(paths), ""), self.root) if paths else self

    def matches(self, other: Space) -> bool:
        """Whether the spaces are equal, ignoring the order of a Dict's keys and rounding in the bounds."""
        return self.leaves.keys() == other.leaves.keys() and all(
            (a.kind, a.shape, a.dtype) == (b.kind, b.shape, b.dtype) and np.allclose([a.low, a.high], [b.low, b.high])
            for a, b in ((leaf, other.leaves[path]) for path, leaf in self.leaves.items())
        )

    def to_gymnasium(self) -> Any:
        return _rebuild(self.tree)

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
            path = "/".join(map(str, route)) if route else self.root
            if path in routes:
                raise InputError(f"Two parts of the {self.root} space are both named {path!r}. Rename one.")
            routes[path] = route, node

        visit(self.tree, ())
        return routes


def _describe(space: Any, name: str) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {"kind": "dict", "items": [[k, _describe(s, f"{name}/{k}")] for k, s in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "tuple", "items": [[i, _describe(s, f"{name}/{i}")] for i, s in enumerate(space)]}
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


def _rebuild(node: dict[str, Any]) -> Any:
    from gymnasium import spaces

    if node["kind"] == "dict":
        return spaces.Dict([(key, _rebuild(child)) for key, child in node["items"] if child is not None])
    if node["kind"] == "tuple":
        if any(child is None for _, child in node["items"]):
            raise InputError("A Tuple observation with a dropped part has no Gymnasium space. Use a Dict.")
        return spaces.Tuple([_rebuild(child) for _, child in node["items"]])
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
            name = f"{prefix}{key}"
            parts[key] = _nest(child, flat, name + "/") if "items" in child else flat[name]
    return parts if node["kind"] == "dict" else tuple(parts.get(key) for key, _ in node["items"])


def _prune(node: dict[str, Any], paths: set[str], prefix: str) -> dict[str, Any]:
    if "items" not in node:
        return node
    items = [
        [key, None if child is None or f"{prefix}{key}" in paths else _prune(child, paths, f"{prefix}{key}/")]
        for key, child in node["items"]
    ]
    return {**node, "items": items}
