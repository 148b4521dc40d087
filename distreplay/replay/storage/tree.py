"""A sum tree with 16 children a node, walked level by level for a whole batch."""

import numpy as np

from distreplay.core.jit import kernel
from distreplay.replay.storage.intrinsics import prefetch

FAN = 16
BLOCK = 256  # leaves that share one cached minimum or maximum
_1, _2, _3 = np.uint64(1), np.uint64(2), np.uint64(3)  # with unsigned indices, Numba adds no check for negative ones


class SumTree:
    """Holds float64 weights and draws by them. Parents are recomputed from their children, so sums never drift."""

    def __init__(self, size: int) -> None:
        widths = [-(-size // FAN) * FAN]
        while widths[-1] > FAN:
            widths.append(-(-widths[-1] // FAN**2) * FAN)
        self._starts = np.cumsum([0, *widths])  # of each level, leaves first; the last is the root's
        # Aligned, a node's children take two cache lines and not three.
        spare = np.zeros(self._starts[-1] + 1 + 8)
        self._nodes = spare[-spare.ctypes.data % 64 // 8 :][: self._starts[-1] + 1]
        self.leaves = self._nodes[:size]
        self._minima = np.full(-(-size // BLOCK), np.inf)  # of each block; NaN where it must be computed again

    @property
    def total(self) -> float:
        return self._nodes.item(-1)

    def min_weight(self) -> float:
        """Return the smallest weight above zero, or inf if there is none."""
        return _min_weight(self.leaves, self._minima)

    def set(self, slots: np.ndarray, weights: np.ndarray) -> None:
        """Set the weights of some leaves. Where a slot repeats, its last weight holds."""
        _set(self._nodes, self._starts, self._minima, slots, weights)

    def leaves_changed(self, start: int, stop: int) -> None:
        """Take in the weights that were written straight into `leaves[start:stop]`."""
        _sum_range(self._nodes, self._starts, self._minima, start, stop)

    def draw_distinct(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw up to `count` leaves, each by weight among those that are left. The tree stays as it was.

        Returns them with the time at which each comes, if every leaf comes at an exponential time at the rate of its
        weight. So the earliest of several trees' draws are a draw from all of them.
        """
        return _draw_distinct(self._nodes, self._starts, rng.random(count), rng.exponential(size=count))

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Return the leaf at each fraction (0..1) of a positive total. A leaf of weight zero is never found."""
        return _find(self._nodes, self._starts, fractions)


@kernel(inline="always")
def _sum4(nodes: np.ndarray, first: np.uint64, skip: int) -> float:
    at = first + np.uint64(skip)
    return (nodes[at] + nodes[at + _1]) + (nodes[at + _2] + nodes[at + _3])


@kernel(inline="always")
def _choose(a: float, b: float, c: float, d: float, target: float) -> tuple[int, float]:
    """Return which of four weights `target` falls in, and how far into it.

    It passes a weight only if a later one is above zero, so rounding never carries it into an empty one.
    """
    one = (target >= a) & (b + c + d > 0)
    two = (target >= a + b) & (c + d > 0)
    three = (target >= a + b + c) & (d > 0)
    return int(one) + int(two) + int(three), target - (a * one + b * two + c * three)


@kernel()
def _set(nodes: np.ndarray, starts: np.ndarray, minima: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for i in range(len(slots)):
        slot, weight = slots[i], weights[i]
        block = slot // BLOCK
        if 0 < weight <= minima[block]:
            minima[block] = weight
        elif nodes[slot] == minima[block]:
            minima[block] = np.nan
        nodes[slot] = weight
    _sum_above(nodes, starts, slots)


@kernel(inline="always")
def _sum_children(nodes: np.ndarray, starts: np.ndarray, level: int, parent: int) -> None:
    at = np.uint64(starts[level] + parent * FAN)
    total = (_sum4(nodes, at, 0) + _sum4(nodes, at, 4)) + (_sum4(nodes, at, 8) + _sum4(nodes, at, 12))
    nodes[np.uint64(starts[level + 1] + parent)] = total


@kernel()
def _sum_above(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray) -> None:
    for level in range(len(starts) - 1):
        parents = (starts[level + 1] - starts[level]) // FAN
        if parents < len(slots):  # most would be summed many times
            for parent in range(parents):
                _sum_children(nodes, starts, level, parent)
            continue
        done = -1
        for slot in slots:
            parent = slot >> 4 * (level + 1)
            if parent != done:
                _sum_children(nodes, starts, level, parent)
                done = parent


@kernel()
def _sum_range(nodes: np.ndarray, starts: np.ndarray, minima: np.ndarray, start: int, stop: int) -> None:
    first, last = start, stop - 1
    minima[first // BLOCK : last // BLOCK + 1] = np.nan
    for level in range(len(starts) - 1):
        first, last = first // FAN, last // FAN
        for parent in range(first, last + 1):
            _sum_children(nodes, starts, level, parent)


@kernel()
def _draw_distinct(nodes: np.ndarray, starts: np.ndarray, fractions: np.ndarray, waits: np.ndarray) -> tuple:
    slots, weights, times = np.empty(len(waits), np.int64), np.empty(len(waits)), np.empty(len(waits))
    count, now = 0, 0.0
    while count < len(waits) and nodes[-1] > 0:
        now += waits[count] / nodes[-1]
        slot = _find(nodes, starts, fractions[count : count + 1])[0]
        slots[count], weights[count], times[count] = slot, nodes[slot], now
        nodes[slot] = 0
        _sum_above(nodes, starts, slots[count : count + 1])
        count += 1
    for i in range(count):
        nodes[slots[i]] = weights[i]
    _sum_above(nodes, starts, slots[:count])
    return slots[:count], times[:count]


@kernel()
def _find(nodes: np.ndarray, starts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    found = np.zeros(len(fractions), np.int64)
    rest = fractions * nodes[-1]
    address = np.int64(nodes.ctypes.data)
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(found)):
            first = starts[level] + found[i] * FAN
            at = np.uint64(first)
            # First one of four groups, then one of its four children: a third of the comparisons of a plain scan.
            group, target = _choose(
                _sum4(nodes, at, 0), _sum4(nodes, at, 4), _sum4(nodes, at, 8), _sum4(nodes, at, 12), rest[i]
            )
            at += np.uint64(4 * group)
            child, rest[i] = _choose(nodes[at], nodes[at + _1], nodes[at + _2], nodes[at + _3], target)
            child += 4 * group
            found[i] = found[i] * FAN + child
            if level:
                children = address + 8 * (starts[level - 1] + found[i] * FAN)
                prefetch(children)
                prefetch(children + 64)
    return found


@kernel()
def _min_weight(leaves: np.ndarray, minima: np.ndarray) -> float:
    least = np.inf
    for block in range(len(minima)):
        if np.isnan(minima[block]):
            low = np.inf
            for weight in leaves[block * BLOCK : (block + 1) * BLOCK]:
                if 0 < weight < low:
                    low = weight
            minima[block] = low
        least = min(least, minima[block])
    return least
