"""Bringing a dataset's observations and actions into the env's spaces, or refusing those in other units."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.spaces import Leaf, Space
from distreplay.core.values import BadValue, as_dtype, as_shape
from distreplay.datasets.bounds import ROUNDING, Limits, is_closed
from distreplay.datasets.demos import USE_MAP

FAR = 1.0  # widths of its Box, beyond which an observation is taken to be in other units


class OutOfBounds(InputError):
    """A sound number that the env's space has no room for."""


class SpaceFit:
    """Converts one space's values. `how` is the value of `demos.obs` or `demos.actions`.

    `theirs` is what the dataset declares. With `mapped`, the values come from `demos.map`, and only they are judged.
    Values that `may_stray` are not held to the bounds.
    """

    def __init__(self, theirs: Space, ours: Space, how: str, mapped: bool, may_stray: bool = False) -> None:
        self._theirs = theirs
        self._ours = ours
        self._how = how
        self._mapped = mapped
        self._is_action = ours.root == "action"
        self._setting = "demos.actions" if self._is_action else "demos.obs"
        self._limits = {
            path: Limits(leaf, ROUNDING) if self._is_action else Limits(leaf, FAR, open_too=False)
            for path, leaf in ours.leaves.items()
            if leaf.kind == "box" and how not in ("clip", "keep") and not may_stray
        }

    def other_form(self) -> bool:
        """Whether the dataset declares other keys, kinds or shapes. Dtypes are converted, where that loses nothing."""
        forms = [{path: (x.kind, x.shape) for path, x in one.leaves.items()} for one in (self._theirs, self._ours)]
        return not self._mapped and forms[0] != forms[1]

    def other_bounds(self) -> str | None:
        """Say where the declared bounds differ from the env's in a way that the settings do not settle."""
        for path, theirs, ours in self._differing():
            at = tuple(np.argwhere(_differ(theirs, ours))[0].tolist())
            name = self._ours.label(path) + (str(list(at)) if ours.low.size > 1 else "")
            found = (
                f"It declares {name} in [{theirs.low[at]:g}, {theirs.high[at]:g}], and the env in "
                f"[{ours.low[at]:g}, {ours.high[at]:g}]."
            )
            if self._how == "check" and not self._mapped:
                rescale = f"Set {self._setting}=rescale to map the one range onto the other. "
                return f"{found} {rescale * _can_rescale(theirs, ours)}{self._way_out()}"
            if self._how == "rescale" and not _can_rescale(theirs, ours):
                return f"{found} {self._setting}=rescale cannot map one number of choices onto another. {USE_MAP}"
        return None

    def convert(self, value: Any, rows: int, start: int) -> dict[str, np.ndarray]:
        """Return the leaves by path, with `rows` steps from `start` on. Raises OutOfBounds or BadValue."""
        flat = self._ours.flatten(value)
        return {path: self._leaf(path, flat[path], rows, start) for path in flat}

    def _leaf(self, path: str, value: Any, rows: int, start: int) -> np.ndarray:
        leaf = self._ours.leaves[path]
        label = self._ours.label(path)
        values = as_shape(label, value, leaf.shape, (rows,))
        values = as_dtype(label, values, values.dtype, start)  # which refuses NaN
        if self._how == "rescale" and (theirs := self._comparable(path)):
            values = _rescaled(values, theirs, leaf)
        limits = self._limits.get(path)
        if limits and (found := limits.first_outside(label, values, start) or _dark_image(label, values, leaf, start)):
            raise OutOfBounds(f"{found} {self.other_bounds() or self._way_out()}")
        if self._is_action and leaf.kind == "box":
            values = values.clip(leaf.low, leaf.high)
        try:
            return leaf.convert(label, values, (rows,), start)
        except BadValue as error:
            if bounds := self.other_bounds():
                raise OutOfBounds(f"{error} {bounds}") from None
            raise

    def _differing(self) -> Iterator[tuple[str, Leaf, Leaf]]:
        for path, ours in self._ours.leaves.items():
            if (theirs := self._comparable(path)) and _differ(theirs, ours).any():
                yield path, theirs, ours

    def _comparable(self, path: str) -> Leaf | None:
        theirs = self._theirs.leaves.get(path)
        return theirs if theirs and theirs.shape == self._ours.leaves[path].shape else None

    def _way_out(self) -> str:
        if self._is_action:
            return f"If the actions are in the env's units, set demos.actions=clip to keep them in bounds. {USE_MAP}"
        return f"If the observations are in the env's units, set demos.obs=keep. {USE_MAP}"


def _differ(theirs: Leaf, ours: Leaf) -> np.ndarray:
    """For each element, whether both have bounds and those are not the same. No bounds say nothing of units."""
    same = np.isclose(theirs.low, ours.low, rtol=ROUNDING) & np.isclose(theirs.high, ours.high, rtol=ROUNDING)
    return np.asarray(is_closed(theirs) & is_closed(ours) & ~same)


def _can_rescale(theirs: Leaf, ours: Leaf) -> bool:
    return ours.kind == "box" or np.array_equal(theirs.high - theirs.low, ours.high - ours.low)


def _rescaled(values: np.ndarray, theirs: Leaf, ours: Leaf) -> np.ndarray:
    differ = _differ(theirs, ours)
    if not differ.any():
        return values
    their_low, our_low = (np.where(differ, leaf.low, 0) for leaf in (theirs, ours))
    their_high, our_high = (np.where(differ, leaf.high, 1) for leaf in (theirs, ours))
    moved = (values - their_low) * ((our_high - our_low) / (their_high - their_low)) + our_low
    return moved if ours.dtype.kind == "f" else np.rint(moved)


def _dark_image(label: str, values: np.ndarray, leaf: Leaf, start: int) -> str | None:
    """Describe frames that are in 0..1 for a camera of 0..255, if these are. They lie within its bounds."""
    if values.dtype.kind != "f" or len(leaf.shape) < 2 or not values.size:
        return None
    if leaf.low.flat[0] != 0 or leaf.high.flat[0] != 255 or values.max() > 1 or (values == values.round()).all():
        return None
    return f"{label} is within [0, 1] from step {start} to the end, and its bounds are [0, 255]."
