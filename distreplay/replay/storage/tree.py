"""A sum tree with 16 children a node, walked level by level for a whole batch."""

import numpy as np

from distreplay.core.jit import UNCOUNTED, kernel
from distreplay.replay.storage.choosing import FAN, choose_child, sum_children
from distreplay.replay.storage.intrinsics import prefetch

BLOCK = 256  # leaves that share one cached minimum or maximum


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
        slots = np.empty(len(fractions), np.int64)
        _find(self._nodes, self._starts, fractions.copy(), slots)
        return slots

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw `count` leaves independently, as `find` does. Returns them with their probabilities."""
        slots = np.empty(count, np.int64)
        fractions = rng.random(count)
        _find(self._nodes, self._starts, fractions, slots)
        return slots, fractions


@kernel(**UNCOUNTED)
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
    children = np.int64(nodes.ctypes.data) + 8 * (starts[level] + parent * FAN)
    nodes[np.uint64(starts[level + 1] + parent)] = sum_children(children)  # unsigned: Numba adds no check for < 0


@kernel(**UNCOUNTED)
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
        _find(nodes, starts, fractions[count : count + 1], slots[count : count + 1])
        slot = slots[count]
        weights[count] = nodes[slot]
        times[count] = now
        nodes[slot] = 0
        _sum_above(nodes, starts, slots[count : count + 1])
        count += 1
    for i in range(count):
        nodes[slots[i]] = weights[i]
    _sum_above(nodes, starts, slots[:count])
    return slots[:count], times[:count]


@kernel(error_model="numpy")
def _find(nodes: np.ndarray, starts: np.ndarray, rest: np.ndarray, found: np.ndarray) -> None:
    """Fill `found` with the leaf at each fraction in `rest`, and replace the fraction with that leaf's probability."""
    total = nodes[-1]
    address = np.int64(nodes.ctypes.data)
    for i in range(len(found)):
        found[i] = 0
        rest[i] *= total
    for level in range(len(starts) - 2, -1, -1):
        this_level = address + 8 * starts[level]
        next_level = address + 8 * starts[max(level - 1, 0)]
        for i in range(len(found)):
            child, before = choose_child(this_level + 8 * FAN * found[i], rest[i])
            found[i] = found[i] * FAN + child
            rest[i] -= before
            if level:
                prefetch(next_level + 8 * FAN * found[i])
                prefetch(next_level + 8 * FAN * found[i] + 64)
    for i in range(len(found)):
        rest[i] = nodes[found[i]] / total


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
