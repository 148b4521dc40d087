"""One named priority of a store: each row's value, and the trees that draw steps, windows and sequences by it."""

from dataclasses import dataclass, field

import numpy as np

from distreplay.core.jit import UNCOUNTED, kernel
from distreplay.replay.options import SequenceSpec
from distreplay.replay.storage.intrinsics import prefetch
from distreplay.replay.storage.layout import AHEAD, BEHIND, FLAGS, INTERVENED, PIECE, STEP
from distreplay.replay.storage.powers import raise_to
from distreplay.replay.storage.tree import BLOCK, SumTree

MAX_WINDOW_TREES = 4  # each takes 8.5 bytes a row, so only the last few lengths asked for are kept
MAX_PENDING = 1024  # changes that a window tree may be behind by
WHOLE = 0  # as the length of a window: a whole episode
SEQUENCE = -1  # likewise: the trained steps of a sequence


@dataclass
class WindowTree:
    """The tree for windows of one length, with the changes that it has yet to take in."""

    tree: SumTree
    pending: list[tuple[np.ndarray, bool]] = field(default_factory=list)  # slots, and whether only priorities changed
    outdated: int = 0  # how many leaves those changes touch, at most


class Priority:
    """Keeps sum trees in step with a store's `words` and `drawable`. With `alpha` None, all weights are equal.

    The tree of single steps follows every change at once. A tree of windows catches up when it is next asked for,
    and is dropped once a new one would be cheaper, so a length that nobody draws does not slow adds and updates.
    It may be given the `values` of another over the same rows.
    """

    def __init__(
        self,
        words: np.ndarray,
        drawable: np.ndarray,
        alpha: float | None,
        sequences: SequenceSpec | None = None,
        values: np.ndarray | None = None,
    ) -> None:
        self._words, self._drawable = words, drawable
        self._trained, self._stride = (int(sequences.length), int(sequences.every)) if sequences else (1, 1)
        size = len(drawable)
        self.alpha = alpha or 0.0
        self.values = np.zeros(0 if alpha is None else size) if values is None else values
        self._maxima = np.zeros(-(-size // BLOCK))  # of each block's drawable rows; NaN where out of date
        self._steps = SumTree(size) if alpha is not None else None
        self.windows: dict[int, WindowTree] = {}  # by length, oldest first
        self._other_side = np.zeros(0, bool)
        self._takes_helped = False

    def share_sequences(self, other_side: np.ndarray, takes_helped: bool) -> None:
        """Divide the sequences with another pool, whose `drawable` is `other_side`.

        Those that train on any step of a person go to the one that `takes_helped`, whichever has their first step.
        """
        self._other_side = other_side
        self._takes_helped = takes_helped

    def other_side_changed(self, slots: np.ndarray) -> None:
        if SEQUENCE in self.windows:
            self._tell_windows(slots, updated=False)

    def tree(self, length: int) -> SumTree:
        """Return the tree of weights for windows of `length` steps, `WHOLE` or a `SEQUENCE`, each at its first slot."""
        if length == 1 and self._steps:
            return self._steps
        size = len(self._drawable)
        if (window := self.windows.get(length)) is None:
            for old in list(self.windows)[: 1 - MAX_WINDOW_TREES]:
                del self.windows[old]
            slots = _episode_starts(self._words, self._drawable) if length == WHOLE else np.flatnonzero(self._drawable)
            if length == SEQUENCE:
                slots = np.concatenate((slots, np.flatnonzero(self._other_side)))
            window = self.windows[length] = WindowTree(SumTree(size), [(slots, False)])
        if window.pending:
            changed = [self._starts(slots, length) if updated else slots for slots, updated in window.pending]
            for slots in [np.unique(np.concatenate(changed))] if length in (WHOLE, SEQUENCE) else changed:
                self._reweigh(window.tree, length, slots)
        window.pending, window.outdated = [], 0
        return window.tree

    def max_value(self) -> float:
        """Return the largest value of a drawable row, or 0 if there is none."""
        return _max_value(self.values, self._drawable, self._maxima)

    def update(self, slots: np.ndarray, values: np.ndarray) -> None:
        weights = np.empty(len(slots))
        _assign(self.values, self._drawable, self._maxima, slots, values, self.alpha, weights)
        if self._steps:
            self._steps.set(slots, weights)
        if self.windows:
            self._tell_windows(slots, updated=True)

    def values_changed(self, slots: np.ndarray) -> None:
        """Take in an `update` that was made through another `Priority` with the same values."""
        assert self._steps
        self._maxima[slots // BLOCK] = np.nan
        self._reweigh(self._steps, 1, slots)
        self._tell_windows(slots, updated=True)

    def rows_written(self, slot: int, count: int, values: np.ndarray | None) -> None:
        """Take in `count` rows that were written from `slot` on, around the ring, with their `values` if it has any."""
        size = len(self._drawable)
        if slot + count > size:
            first = size - slot
            self.rows_written(slot, first, None if values is None else values[:first])
            self.rows_written(0, count - first, None if values is None else values[first:])
            return
        stop = slot + count
        if self._steps and count:
            self.values[slot:stop] = values
            _weigh_range(self.values, self._drawable, self._maxima, self._steps.leaves, slot, stop, self.alpha)
            self._steps.leaves_changed(slot, stop)
        if self.windows:
            self._tell_windows(np.arange(slot, stop), updated=False)

    def drawable_changed(self, slots: np.ndarray) -> None:
        """Take in that some rows can no longer be drawn, or can be from now on."""
        if self._steps:
            self._maxima[slots // BLOCK] = np.nan
            self._reweigh(self._steps, 1, slots)
        self._tell_windows(slots, updated=False)

    def _tell_windows(self, slots: np.ndarray, updated: bool) -> None:
        """Note a change for the window trees. An `updated` priority also bears on windows that start before it."""
        for length, window in list(self.windows.items()) if self.windows else ():
            window.pending.append((slots, updated))
            window.outdated += len(slots) * (max(length, 1) if updated else 1)
            if window.outdated > len(self._drawable) or len(window.pending) > MAX_PENDING:
                del self.windows[length]

    def _starts(self, slots: np.ndarray, length: int) -> np.ndarray:
        """Return the first slot of each window that holds one of `slots`."""
        if length == WHOLE:
            return (slots - self._words[slots, BEHIND]) % len(self._drawable)
        if length == SEQUENCE:
            starts = _window_starts(slots, self._trained, len(self._drawable))
            return starts[self._words[starts, STEP] % self._stride == 0]
        return _window_starts(slots, length, len(self._drawable))

    def _reweigh(self, tree: SumTree, length: int, slots: np.ndarray) -> None:
        rows = self.values, self._drawable, self._words, slots
        if length == SEQUENCE:
            sides = self._other_side, self._takes_helped
            tree.set(slots, _sequence_weights(*rows, self._trained, self._stride, self.alpha, *sides))
        else:
            tree.set(slots, _weights(*rows, length, self.alpha))


@kernel(inline="always")
def _window_priority(values: np.ndarray, slot: int, length: int) -> float:
    if len(values) == 0:
        return 1.0
    priority = values[slot]
    if length > 1:
        largest, total = 0.0, 0.0
        for _ in range(length):
            largest, total = max(largest, values[slot]), total + values[slot]
            slot = slot + 1 if slot + 1 < len(values) else 0
        priority = 0.9 * largest + 0.1 * total / length
    return priority


@kernel(inline="always")
def _is_helped(words: np.ndarray, slot: int, length: int) -> bool:
    flags = 0
    for step in range(length):
        flags |= words[(slot + step) % len(words), FLAGS]
    return flags & INTERVENED != 0


@kernel()
def _window_starts(slots: np.ndarray, length: int, size: int) -> np.ndarray:
    """Return the first slot of each window that holds one of `slots`. Consecutive slots share all but one."""
    starts, count = np.empty(len(slots) * length, np.int64), 0
    for i, slot in enumerate(slots):
        for start in range(slot if i and slot == slots[i - 1] + 1 else slot - length + 1, slot + 1):
            starts[count] = start if start >= 0 else start % size
            count += 1
    return starts[:count]


@kernel()
def _weights(
    values: np.ndarray, drawable: np.ndarray, words: np.ndarray, slots: np.ndarray, length: int, alpha: float
) -> np.ndarray:
    weights = np.zeros(len(slots))
    for i, slot in enumerate(slots):
        if not drawable[slot]:
            continue
        if length == WHOLE:
            if words[slot, STEP] == 0 and not words[slot, FLAGS] & PIECE:
                weights[i] = _window_priority(values, slot, words[slot, AHEAD])
        elif length == 1 or words[slot, AHEAD] >= length:
            weights[i] = _window_priority(values, slot, length)
    raise_to(weights, alpha)
    return weights


@kernel()
def _sequence_weights(
    values: np.ndarray,
    drawable: np.ndarray,
    words: np.ndarray,
    slots: np.ndarray,
    length: int,
    stride: int,
    alpha: float,
    other_side: np.ndarray,
    takes_helped: bool,
) -> np.ndarray:
    weights = np.zeros(len(slots))
    shared = len(other_side) > 0
    for i, slot in enumerate(slots):
        if not (drawable[slot] or (shared and other_side[slot])) or words[slot, STEP] % stride:
            continue
        trained = min(length, words[slot, AHEAD])
        if not shared or _is_helped(words, slot, trained) == takes_helped:
            weights[i] = _window_priority(values, slot, trained)
    raise_to(weights, alpha)
    return weights


@kernel()
def _episode_starts(words: np.ndarray, drawable: np.ndarray) -> np.ndarray:
    """Return some slots, among which is the first of every whole episode. It skips over each segment."""
    starts, slot = [], 0
    while slot < len(words):
        if drawable[slot]:
            starts.append(slot)
            slot += words[slot, AHEAD]
        slot += 1
    return np.array(starts, np.int64)


@kernel()
def _weigh_range(
    values: np.ndarray,
    drawable: np.ndarray,
    maxima: np.ndarray,
    leaves: np.ndarray,
    start: int,
    stop: int,
    alpha: float,
) -> None:
    maxima[start // BLOCK : (stop - 1) // BLOCK + 1] = np.nan
    values, drawable, leaves = values[start:stop], drawable[start:stop], leaves[start:stop]
    for i in range(len(leaves)):
        leaves[i] = values[i] if drawable[i] else 0.0
    raise_to(leaves, alpha)


@kernel(**UNCOUNTED)
def _assign(
    values: np.ndarray,
    drawable: np.ndarray,
    maxima: np.ndarray,
    slots: np.ndarray,
    new: np.ndarray,
    alpha: float,
    weights: np.ndarray,
) -> None:
    """Give some slots `new` values, and fill `weights` with those of their single steps."""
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
        weights[i] = new[i] if drawable[slot] else 0.0
    raise_to(weights, alpha)


@kernel()
def _max_value(values: np.ndarray, drawable: np.ndarray, maxima: np.ndarray) -> float:
    for block in range(len(maxima)):
        if np.isnan(maxima[block]):
            largest = 0.0
            for slot in range(block * BLOCK, min((block + 1) * BLOCK, len(values))):
                largest = max(largest, values[slot] * drawable[slot])
            maxima[block] = largest
    return maxima.max()
