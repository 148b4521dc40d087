"""Holding the steps of many envs until their episodes or pieces are complete, with no Python work for each env."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from distreplay.core.pieces import PieceCutter, Segments

Columns = dict[str, np.ndarray]
Slots = np.ndarray | slice

FIRST_DEPTH = 16  # rows of each env's ring, which grows as it must
NO_FIELDS = np.dtype([])


class Recorded(NamedTuple):
    """Complete segments, one after another. Each column has all their rows."""

    segments: Segments
    obs: Columns
    steps: Columns  # a segment's last row has no step, and holds zeros
    packed: np.ndarray  # the columns that are neither in `obs` nor in `steps`, as records
    slots: np.ndarray  # where each row lay in the recorder

    def each(self) -> Iterator[tuple[Segments, Columns, Columns]]:
        """Yield each segment with Python's own numbers, and its T+1 observations and T steps."""
        stop = 0
        for values in zip(*(column.tolist() for column in self.segments), strict=True):
            segment = Segments(*values)
            start = stop
            stop += segment.sizes
            obs = {name: column[start:stop] for name, column in self.obs.items()}
            yield segment, obs, {name: column[start : stop - 1] for name, column in self.steps.items()}


class Recorder:
    """Copies values into a (depth, envs) array for each name, kept flat, in which each env has a ring of rows.

    A column takes the shape and dtype of the first values that it is given. If `packed` has a field of that name and
    dtype, the values go into its records, which spares a taker of such records a copy.
    """

    def __init__(self, cutter: PieceCutter, packed: np.dtype = NO_FIELDS) -> None:
        self.cutter = cutter
        self._count = len(cutter.head)
        self._size = FIRST_DEPTH * self._count  # of each column
        self._packed = np.zeros(self._size, packed)
        self._packed_names: set[str] = set()  # of the columns that are views of it
        self._obs: Columns = {}
        self._steps: Columns = {}
        self._tail = np.zeros(self._count, int)  # the position of each env's oldest row that is yet to be taken
        self._find_slots()
        self._surely_fitting = 0  # rows that any ring has room for

    @property
    def size(self) -> int:
        """The slots of all rings. When that doubles, the row in a slot s is in s + the old size too."""
        return self._size

    def newest_slots(self, envs: np.ndarray) -> np.ndarray:
        return self._slots.take(envs)

    def begin(self, envs: np.ndarray, ids: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
        """Begin an episode in each of `envs`. Each array has a row for each of those."""
        self._make_room()
        self._write(self._obs, self._advance(envs)[1], obs)
        self.cutter.begin(envs, ids)

    def add(
        self,
        envs: np.ndarray,
        step: Mapping[str, np.ndarray],
        next_obs: Mapping[str, np.ndarray],
        terminated: np.ndarray,
        ended: np.ndarray,
    ) -> None:
        """Record one step of each of `envs`. Each array has a row for each of those."""
        self._make_room()
        slots, following = self._advance(envs)
        self._write(self._steps, slots, step)
        self._write(self._obs, following, next_obs)
        self.cutter.step(envs, terminated, ended)

    def pay_late(self, reward: np.ndarray, may_get_more: np.ndarray) -> None:
        """As `Adder.pay_late`, to the column `reward`."""
        envs = reward.nonzero()[0]
        if len(envs) and "reward" in self._steps:
            self._steps["reward"][self._slots_of(self.cutter.head[envs] - 1, envs)] += reward[envs]
        self.cutter.kept_back = may_get_more.copy() if may_get_more.any() else None

    def take(self) -> Recorded | None:
        """Remove and return the segments that are complete."""
        cutter = self.cutter
        segments = cutter.take()
        if segments is None:
            return None
        sizes = segments.sizes
        stops = sizes.cumsum()
        positions = np.arange(stops[-1]) + (segments.last + 1 - stops).repeat(sizes)
        slots = self._slots_of(positions, segments.env.repeat(sizes))
        packed = self._packed.take(slots)
        obs = self._take_unpacked(self._obs, slots)
        steps = self._take_unpacked(self._steps, slots)
        for name in self._steps:
            column = steps[name] if name in steps else packed[name]
            column[stops - 1] = 0
        is_needed = cutter.is_open if cutter.kept_back is None else cutter.is_open | cutter.kept_back
        self._tail = np.where(is_needed, cutter.first, cutter.head + 1)
        return Recorded(segments, obs, steps, packed, slots)

    def _take_unpacked(self, columns: Columns, slots: np.ndarray) -> Columns:
        return {name: column.take(slots, 0) for name, column in columns.items() if name not in self._packed_names}

    def _slots_of(self, positions: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return (positions * self._count + envs) % self._size

    def _find_slots(self) -> None:
        self._slots = self._slots_of(self.cutter.head, np.arange(self._count))  # of each env's newest row
        self._next_slot = np.roll(np.arange(self._size), -self._count)  # in the same ring, after each slot

    def _advance(self, envs: np.ndarray) -> tuple[Slots, Slots]:
        """Move `envs` on by one row. Returns their slots before and after."""
        if len(envs) == self._count == 1:  # a slice is written in half the time
            slot = self._slots.item()
            after = (slot + 1) % self._size
            self._slots[0] = after
            return slice(slot, slot + 1), slice(after, after + 1)
        slots = self._slots.take(envs)
        following = self._next_slot.take(slots)
        self._slots.put(envs, following)
        return slots, following

    def _write(self, columns: Columns, slots: Slots, values: Mapping[str, np.ndarray]) -> None:
        for name, rows in values.items():
            if name not in columns:
                columns[name] = self._new_column(name, rows)
            columns[name][slots] = rows

    def _new_column(self, name: str, rows: np.ndarray) -> np.ndarray:
        if name in (self._packed.dtype.names or ()) and self._packed.dtype[name].base == rows.dtype:
            self._packed_names.add(name)
            return self._packed[name]
        return np.zeros((self._size, *rows.shape[1:]), rows.dtype)

    def _make_room(self) -> None:
        """See to it that each ring has room for one more row."""
        if self._surely_fitting <= 0:
            held = int((self.cutter.head - self._tail).max()) + 1
            if held >= self._size // self._count:
                self._double()
            self._surely_fitting = self._size // self._count - held
        self._surely_fitting -= 1

    def _double(self) -> None:
        # Position p moves from row p % depth to row p % (2 * depth), which is one of the two copies of it.
        self._packed = self._packed.take(np.arange(2 * self._size), mode="wrap")
        for columns in (self._obs, self._steps):
            for name, column in columns.items():
                columns[name] = self._packed[name] if name in self._packed_names else np.concatenate((column, column))
        self._size *= 2
        self._find_slots()
