"""The steps of a store that fill one share of a batch."""

from typing import NamedTuple, Self

import numpy as np

from distreplay.replay.spec import Spec
from distreplay.replay.storage.priority import Priority


class PoolTotals(NamedTuple):
    """What a router needs to know of a pool to split a draw and weight its rows."""

    mass: float = 0.0  # the sum of the weights
    size: int = 0  # steps or windows that can be drawn
    min_weight: float = np.inf  # the smallest weight above zero, where weights are normalised by it


class Pool:
    """Says which slots of the ring `words` it draws from, and keeps their trees: one for each priority, and None.

    A row has one value of each priority, whichever pool it is in. So a further pool shares those of the `first`.
    It is that of a person's steps, and also draws every sequence that trains on one.
    """

    def __init__(self, words: np.ndarray, spec: Spec, first: Self | None = None) -> None:
        self.drawable = np.zeros(len(words), bool)
        self.size = 0
        self._spec = spec
        self.priorities: dict[str | None, Priority] = {None: Priority(words, self.drawable, None, spec.sequences)}
        for name, options in spec.priorities.items():
            values = first.priorities[name].values if first else None
            self.priorities[name] = Priority(words, self.drawable, float(options.alpha), spec.sequences, values)
        self._other_side: list[Priority] = []  # the priorities of the pool that it divides the sequences with
        if first and spec.sequences:
            self._share_sequences(first, takes_helped=True)
            first._share_sequences(self, takes_helped=False)

    def add(self, slots: np.ndarray) -> None:
        """Start drawing from slots that the pool does not have."""
        self.drawable[slots] = True
        self.size += len(slots)
        self._tell_priorities(slots)

    def remove(self, slots: np.ndarray) -> np.ndarray:
        """Stop drawing from some slots. Returns those of them that the pool had."""
        slots = slots[self.drawable[slots]]
        self.drawable[slots] = False
        self.size -= len(slots)
        self._tell_priorities(slots)
        return slots

    def totals(self, by: str | None, length: int) -> PoolTotals:
        """Sum up the windows of `length` steps, as `Priority.tree` names them, under a priority or uniformly."""
        count = self.size if length == 1 else int(self.priorities[None].tree(length).total)
        if by is None:
            return PoolTotals(float(count), count, 1.0)
        tree = self.priorities[by].tree(length)
        by_buffer = self._spec.priorities[by].normalize == "buffer"
        return PoolTotals(tree.total, count, tree.min_weight() if by_buffer else np.inf)

    def tell_other_side(self, slots: np.ndarray) -> None:
        """Note that it has gained or lost some slots, at which sequences of the other pool may start."""
        for priority in self._other_side:
            priority.other_side_changed(slots)

    def _share_sequences(self, other: Self, takes_helped: bool) -> None:
        self._other_side = list(other.priorities.values())
        for priority in self.priorities.values():
            priority.share_sequences(other.drawable, takes_helped)

    def _tell_priorities(self, slots: np.ndarray) -> None:
        if len(slots):
            for priority in self.priorities.values():
                priority.drawable_changed(slots)
            self.tell_other_side(slots)
