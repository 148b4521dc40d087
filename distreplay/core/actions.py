"""An action space as agents see it: continuous values and branches of choices, in one array. Loads no torch.

Each element of a Discrete, MultiDiscrete or MultiBinary is a *branch*. The leaves of a Dict or a Tuple are *joined*:
flattened, and set side by side as float64. A mask has a flag for each choice, branch after branch.
A branch whose flags are all 0 is *absent*, as for a unit that is not in play. It takes its first choice.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.spaces import Leaf, Space
from distreplay.core.values import as_shape

_LARGEST_DRAW = 2.0**62  # the bounds of an int64 Box, as floats, can round out of its range


class ActionParts:
    """`leaf` describes the one array. `box_columns` and `choice_columns` index it once it is flat."""

    def __init__(self, space: Space) -> None:
        self.space, self.nested = space, "items" in space.tree
        leaves = list(space.leaves.values())
        self._ends = np.cumsum([leaf.low.size for leaf in leaves])
        self._low = np.array([bound for leaf in leaves for bound in leaf.low.flat])
        self._high = np.array([bound for leaf in leaves for bound in leaf.high.flat])
        self.leaf = self._joined(np.arange(len(self._low))) if self.nested else leaves[0]
        is_box = np.array([leaf.kind == "box" for leaf in leaves for _ in range(leaf.low.size)], bool)
        self.box_columns, self.choice_columns = np.flatnonzero(is_box), np.flatnonzero(~is_box)
        self.firsts = self._low[self.choice_columns].astype(np.int64)  # each branch's first choice
        self.sizes = self._high[self.choice_columns].astype(np.int64) - self.firsts + 1
        self._starts = self.sizes.cumsum() - self.sizes  # each branch's first place in a mask
        self.is_one_choice = space.tree["kind"] == "discrete"
        self.continuous, self.choices = len(self.box_columns), int(self.sizes.sum())
        self.kind = "box" if space.tree["kind"] == "box" else "mixed" if self.continuous else "discrete"

    @cached_property
    def box(self) -> Leaf:
        """The continuous values alone."""
        return self._joined(self.box_columns) if self.nested else self.leaf

    @cached_property
    def grid(self) -> tuple[np.ndarray, np.ndarray]:
        """A row for each branch, as long as the longest: each choice's place in a mask, and whether it exists."""
        index = np.arange(self.sizes.max())
        exists = index < self.sizes[:, None]
        return self._starts[:, None] + index * exists, exists

    def join(self, value: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """Return an action as the env takes it, or `rows` of them, as one array."""
        if not self.nested:
            return value
        space, flat = self.space, self.space.flatten(value)
        parts = (as_shape(space.label(path), flat[path], leaf.shape, rows) for path, leaf in space.leaves.items())
        return np.concatenate([part.reshape(*rows, -1) for part in parts], -1, dtype=np.float64)

    def split(self, joined: np.ndarray) -> dict[str, np.ndarray]:
        """Return each leaf by path, in its own shape and dtype."""
        if not self.nested:
            return {self.space.root: joined}
        parts = zip(self.space.leaves.items(), np.split(joined, self._ends[:-1], -1), strict=True)
        return {path: leaf.as_actions(x.reshape(joined.shape[:-1] + leaf.shape)) for (path, leaf), x in parts}

    def for_env(self, joined: np.ndarray) -> Any:
        """The inverse of `join`. A single number becomes a NumPy scalar."""
        return self.space.nest({path: x[()] for path, x in self.split(joined).items()})

    def legal(self, obs: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return the masks (N, choices) in N observations, which are given by path. None: there are no masks."""
        return None if self.space.action_mask is None else self.flags(obs) != 0

    def flags(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return those masks with the values that the env gave."""
        assert self.space.action_mask
        widths = self.space.action_mask.widths.items()
        return np.concatenate([obs[path].reshape(len(obs[path]), -1)[:, -width:] for path, width in widths], 1)

    def absent(self, legal: np.ndarray) -> np.ndarray:
        """Return for N masks which branches (N, K) have no legal choice."""
        return ~np.logical_or.reduceat(legal, self._starts, 1)

    def with_first_choices(self, legal: np.ndarray) -> np.ndarray:
        """Return a copy of some masks that allows the first choice of each absent branch."""
        filled = legal.copy()
        filled[:, self._starts] |= self.absent(legal)
        return filled

    def places(self, actions: np.ndarray) -> np.ndarray:
        """Return for N actions the place (N, K) in a mask of each of their choices."""
        chosen = actions.reshape(len(actions), -1)[:, self.choice_columns].astype(np.int64) - self.firsts
        return np.asarray(self._starts + chosen)

    def allowed(self, actions: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """Return for each of N actions whether its row of `legal` allows all of its choices."""
        return np.asarray(np.take_along_axis(self.with_first_choices(legal), self.places(actions), 1).all(1))

    def require_a_choice(self, obs: Mapping[str, np.ndarray]) -> None:
        """Raise InputError if a batch of one observation has a mask that leaves a policy nothing to do."""
        if self.is_one_choice and (legal := self.legal(obs)) is not None and not legal.any():
            raise InputError("The action mask allows no action. If the episode has ended, reset the env.")

    def random(self, count: int, rng: np.random.Generator, legal: np.ndarray | None = None) -> np.ndarray:
        """Draw `count` uniform actions, among the `legal` ones if there are masks."""
        if self.nested:
            leaves = [_uniform(leaf, count, rng).reshape(count, -1) for leaf in self.space.leaves.values()]
            actions = np.concatenate(leaves, 1, dtype=np.float64)
        else:
            actions = _uniform(self.leaf, count, rng)
        return actions if legal is None else self.made_legal(actions, legal, rng)

    def made_legal(self, actions: np.ndarray, legal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a copy of some actions, with each illegal choice replaced by a uniform legal one."""
        (places, exists), flat = self.grid, actions.reshape(len(actions), -1).copy()
        allowed, index = legal[:, places] & exists, flat[:, self.choice_columns].astype(np.int64) - self.firsts
        kept = np.take_along_axis(allowed, index[..., None], 2)[..., 0]
        drawn = np.where(allowed, rng.random(allowed.shape), -1).argmax(2)
        flat[:, self.choice_columns] = np.where(kept, index, drawn) + self.firsts
        return flat.reshape(actions.shape)

    def _joined(self, columns: np.ndarray) -> Leaf:
        return Leaf("box", columns.shape, np.dtype(np.float64), self._low[columns], self._high[columns])


def seen(obs: Space, action: Space) -> Space:
    """The part of an observation that a network reads: all but a mask that came from the info."""
    return obs.without([action.action_mask.key]) if action.action_mask and action.action_mask.from_info else obs


def with_mask(obs: Any, key: str, action_mask: Any) -> dict[Any, Any]:
    """Add a mask to an observation, or to the parts of its space, so that each leaf keeps its path."""
    if isinstance(obs, Mapping):
        return {**obs, key: action_mask}
    parts = {str(index): part for index, part in enumerate(obs)} if isinstance(obs, tuple) else {"obs": obs}
    return {**parts, key: action_mask}


def with_info_mask(space: Space, obs: Any, key: str, action_mask: Any) -> dict[Any, Any]:
    """`with_mask` for a caller's observation of `space`, where a list may stand for an array or for a Tuple."""
    return with_mask(
        obs if isinstance(obs, Mapping) else {"obs": obs} if "obs" in space.leaves else tuple(obs), key, action_mask
    )


def _uniform(leaf: Leaf, count: int, rng: np.random.Generator) -> np.ndarray:
    """Where actions are whole numbers, both bounds are as likely as any other value."""
    if leaf.dtype.kind == "f":
        low, high = (leaf.low, leaf.high) if leaf.bounded else _finite_bounds(leaf)
        return rng.uniform(low, high, (count, *leaf.shape)).astype(leaf.dtype)
    if leaf.kind == "discrete":
        first = int(leaf.low)  # `rng.integers` takes several times as long
        return ((rng.random(count) * (int(leaf.high) + 1 - first)).astype(np.int64) + first).astype(leaf.dtype)
    low, high = np.clip([leaf.low, leaf.high], -_LARGEST_DRAW, _LARGEST_DRAW).astype(int)
    return rng.integers(low, high + 1, (count, *leaf.shape)).astype(leaf.dtype)


def _finite_bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """In the place of an infinite bound: -1 or 1, or 2 from the other bound if that is further out."""
    low = np.where(np.isfinite(leaf.low), leaf.low, np.minimum(leaf.high, 1) - 2)
    high = np.where(np.isfinite(leaf.high), leaf.high, np.maximum(low, -1) + 2)
    return low, high
