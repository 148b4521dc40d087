"""Finding a dataset's values that lie outside a Box."""

import numpy as np

from distreplay.core.readings import NO_BOUND
from distreplay.core.spaces import Leaf

ROUNDING = 1e-3  # of a Box's width: how far out an action may be, as float16 or a text file leaves it


class Limits:
    """A Box's bounds, each moved outward by `margin` times its width. Without `open_too`, a half-open Box has none."""

    def __init__(self, leaf: Leaf, margin: float, open_too: bool = True) -> None:
        self._leaf = leaf
        closed = is_closed(leaf)
        nearer = np.minimum(np.minimum(abs(leaf.low), abs(leaf.high)), NO_BOUND)
        room = np.where(closed, margin * width_of(leaf), margin * np.maximum(nearer, 1) if open_too else np.inf)
        self._low = leaf.low - room
        self._high = leaf.high + room
        self._all_within = float(self._low.max(initial=-np.inf)), float(self._high.min(initial=np.inf))

    def first_outside(self, label: str, values: np.ndarray, start: int = 0) -> str | None:
        """Describe the first value outside the limits. `values` has a row for each step from `start` on."""
        low, high = self._all_within
        if not values.size or (low <= float(values.min()) and float(values.max()) <= high):
            return None
        outside = (values < self._low) | (values > self._high)
        if not outside.any():
            return None
        step, *index = (int(i) for i in np.unravel_index(outside.argmax(), outside.shape))
        leaf = self._leaf
        at = tuple(index)
        name = f"{label}{index}" if leaf.low.size > 1 else label
        return (
            f"{name} is {float(values[step][at]):.4g} at step {start + step}, and its bounds are "
            f"[{leaf.low[at]:g}, {leaf.high[at]:g}]."
        )


def is_closed(leaf: Leaf) -> np.ndarray:
    """Whether each element has two finite bounds that differ. The range of a wide dtype counts as no bounds."""
    largest = NO_BOUND
    if leaf.dtype.kind == "f":
        largest = min(largest, float(np.finfo(leaf.dtype).max))
    elif leaf.dtype.kind in "iu" and leaf.dtype.itemsize > 2:
        largest = min(largest, float(np.iinfo(leaf.dtype).max))
    return np.asarray((abs(leaf.low) < largest) & (abs(leaf.high) < largest) & (leaf.low < leaf.high))


def width_of(leaf: Leaf) -> np.ndarray:
    return np.asarray(leaf.high.clip(-NO_BOUND, NO_BOUND) - leaf.low.clip(-NO_BOUND, NO_BOUND))
