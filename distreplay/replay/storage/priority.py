"""One named priority of a store: each row's value, and the trees that draw steps and windows by it."""

from dataclasses import dataclass, field

import numpy as np
from numba import njit

from distreplay.replay.storage.intrinsics import prefetch
from distreplay.replay.storage.layout import AHEAD
from distreplay.replay.storage.powers import raise_to
from distreplay.replay.storage.tree import BLOCK, SumTree

MAX_WINDOW_TREES = 4  # each takes 8.5 bytes a row, so only the last few lengths asked for are kept
MAX_PENDING = 1024  # changes that a window tree may be behind by


@dataclass
class WindowTree:
    """The tree for windows of one length, with the changes that it has yet to take in."""

    tree: SumTree
    pending: list[tuple[np.ndarray, int]] = field(default_factory=list)  # slots, and how many windows hold each
    outdated: int = 0  # how many leaves those changes touch, at most


class Priority:
    """Keeps sum trees in step with a store's `words` and `drawable`. With `alpha` None, all weights are equal.

    The tree of single steps follows every change at once. A tree of windows catches up when it is next asked for,
    and is dropped once a new one would be cheaper, so a length that nobody draws does not slow adds and updates.
    """

    def __init__(self, words: np.ndarray, drawable: np.ndarray, alpha: float | None) -> None:
        self._words, self._drawable = words, drawable
        size = len(drawable)
        self.alpha = alpha or 0.0
        self.values = np.zeros(size) if alpha is not None else np.empty(0)
        self._maxima = np.zeros(-(-size // BLOCK))  # of each block's drawable rows; NaN where out of date
        self._steps = SumTree(size) if alpha is not None else None
        self.windows: dict[int, WindowTree] = {}  # by length, oldest first

    def tree(self, length: int) -> SumTree:
        """Return the tree of weights for windows of `length` steps, each at the slot of its first step."""
        if length == 1 and self._steps:
            return self._steps
        size = len(self._drawable)
        if (window := self.windows.get(length)) is None:
            for old in list(self.windows)[: 1 - MAX_WINDOW_TREES]:
                del self.windows[old]
            window = self.windows[length] = WindowTree(SumTree(size), [(np.flatnonzero(self._drawable), 1)])
        for slots, reach in window.pending:
            self._reweigh(window.tree, length, slots if reach == 1 else _window_starts(slots, reach, size))
        window.pending, window.outdated = [], 0
        return window.tree

    def max_value(self) -> float:
        """Return the largest value of a drawable row, or 0 if there is none."""
        return _max_value(self.values, self._drawable, self._maxima)

    def update(self, slots: np.ndarray, values: np.ndarray) -> None:
        _assign(self.values, self._drawable, self._maxima, slots, values)
        self._changed(slots, earlier_windows=True)

    def rows_changed(self, slots: np.ndarray, values: np.ndarray | None = None) -> None:
        """Update the trees for rows that were written with these `values`, or that can no longer be drawn."""
        if len(self.values):
            # A copy, as Numba would compile the kernel again for a read-only array.
            _overwrite(self.values, self._maxima, slots, self.values[slots] if values is None else values.astype(float))
        self._changed(slots, earlier_windows=False)

    def window_weights(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the weights of the windows that start at `slots`, each with its own length."""
        return _uneven_weights(self.values, slots, lengths, self.alpha)

    def _changed(self, slots: np.ndarray, earlier_windows: bool) -> None:
        """Pass a change on to the trees. With `earlier_windows`, it also bears on those that start before `slots`."""
        if self._steps:
            self._reweigh(self._steps, 1, slots)
        for length, window in list(self.windows.items()) if self.windows else ():
            reach = length if earlier_windows else 1
            window.pending.append((slots, reach))
            window.outdated += len(slots) * reach
            if window.outdated > len(self._drawable) or len(window.pending) > MAX_PENDING:
                del self.windows[length]

    def _reweigh(self, tree: SumTree, length: int, slots: np.ndarray) -> None:
        tree.set(slots, _weights(self.values, self._drawable, self._words, slots, length, self.alpha))


@njit(cache=True, inline="always")
def _window_priority(values: np.ndarray, slot: int, length: int) -> float:
    if len(values) == 0:
        return 1.0
    priority = values[slot]
    if length > 1:
        largest, total = 0.0, 0.0
        for j in range(length):
            value = values[(slot + j) % len(values)]
            largest, total = max(largest, value), total + value
        priority = 0.9 * largest + 0.1 * total / length
    return priority


@njit(cache=True)
def _window_starts(slots: np.ndarray, length: int, size: int) -> np.ndarray:
    """Return the first slot of each window that holds one of `slots`. Consecutive slots share all but one."""
    starts, count = np.empty(len(slots) * length, np.int64), 0
    for i, slot in enumerate(slots):
        for start in range(slot if i and slot == slots[i - 1] + 1 else slot - length + 1, slot + 1):
            starts[count] = start if start >= 0 else start % size
            count += 1
    return starts[:count]


@njit(cache=True)
def _weights(
    values: np.ndarray, drawable: np.ndarray, words: np.ndarray, slots: np.ndarray, length: int, alpha: float
) -> np.ndarray:
    weights = np.zeros(len(slots))
    for i, slot in enumerate(slots):
        if drawable[slot] and (length == 1 or words[slot, AHEAD] >= length):
            weights[i] = _window_priority(values, slot, length)
    raise_to(weights, alpha)
    return weights


@njit(cache=True)
def _uneven_weights(values: np.ndarray, slots: np.ndarray, lengths: np.ndarray, alpha: float) -> np.ndarray:
    weights = np.empty(len(slots))
    for i, slot in enumerate(slots):
        weights[i] = _window_priority(values, slot, lengths[i])
    raise_to(weights, alpha)
    return weights


@njit(cache=True)
def _assign(values: np.ndarray, drawable: np.ndarray, maxima: np.ndarray, slots: np.ndarray, new: np.ndarray) -> None:
    for slot in slots:
        prefetch(np.int64(values.ctypes.data) + 8 * slot)
        prefetch(np.int64(drawable.ctypes.data) + slot)
    for i, slot in enumerate(slots):
        block = slot // BLOCK
        if drawable[slot]:
            if new[i] >= maxima[block]:
                maxima[block] = new[i]
            elif values[slot] == maxima[block]:
                maxima[block] = np.nan
        values[slot] = new[i]


@njit(cache=True)
def _overwrite(values: np.ndarray, maxima: np.ndarray, slots: np.ndarray, new: np.ndarray) -> None:
    for i, slot in enumerate(slots):
        values[slot], maxima[slot // BLOCK] = new[i], np.nan


@njit(cache=True)
def _max_value(values: np.ndarray, drawable: np.ndarray, maxima: np.ndarray) -> float:
    for block in range(len(maxima)):
        if np.isnan(maxima[block]):
            largest = 0.0
            for slot in range(block * BLOCK, min((block + 1) * BLOCK, len(values))):
                largest = max(largest, values[slot] * drawable[slot])
            maxima[block] = largest
    return maxima.max()
