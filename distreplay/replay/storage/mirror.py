"""A store's observations on a learner's device, where its batches are gathered.

The store stays whole on the host, so no push, save or journal touches the device. The *mirror* is brought up to date
by the draws, or by envs on that device. It has a *table* for each observation field, with a row for each slot and
frames as plain pixels. On the CPU it has only the frames, and a draw gives the other fields as arrays.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from distreplay.replay.frames.decoding import decode
from distreplay.replay.frames.refs import REF
from distreplay.replay.options import Hindsight
from distreplay.replay.storage.layout import Field, Layout
from distreplay.replay.storage.rows import FRAMES, ON_DEVICE, Columns, columns_of
from distreplay.replay.storage.store import Store

Tensor = Any  # torch's, which the buffer does not import

COPIED_BYTES = 2**24  # of a table at a time


class Device(Protocol):
    """What a mirror needs of a device. No call waits for it."""

    is_host: bool  # its memory is the host's

    def table(self, rows: int, width: int, dtype: np.dtype) -> Tensor:
        """Return a (rows, width) tensor of any content."""

    def write(self, table: Tensor, start: int, values: np.ndarray) -> None:
        """Copy values to the rows from `start` on."""

    def copy(self, table: Tensor, start: int, values: Tensor) -> None:
        """`write` for values that are bytes on the device."""

    def upload(self, values: np.ndarray) -> Tensor:
        """Return the values on the device. If that `is_host`, they are not copied."""

    def take(self, table: Tensor, indices: Sequence[np.ndarray], field: Field, padded: bool) -> list[Tensor]:
        """Return the rows at each of `indices` of one shape, as values of the field. If `padded`, -1 gives zeros."""

    def join(self, parts: Sequence[Tensor], order: np.ndarray | None) -> Tensor:
        """Concatenate tensors, and take their rows in any `order`."""


class Gathered:
    """The columns of a draw that are tensors on a device. It is sliced and copied as a column is."""

    dtype = None

    def __init__(self, device: Device, tensors: dict[str, Tensor]) -> None:
        self.device = device
        self.tensors = tensors

    def __getitem__(self, rows: slice) -> "Gathered":
        return Gathered(self.device, {name: tensor[rows] for name, tensor in self.tensors.items()})

    def copy(self) -> "Gathered":
        return self  # its tensors were made for this draw alone


def mirrored_fields(layout: Layout, hindsight: Hindsight | None) -> list[Field]:
    """Return the fields of a batch's observations, but for the goals that hindsight replaces on the host."""
    goals = hindsight.goal_keys if hindsight else ()
    fields = [layout.fields[f"obs/{path}"] for path in layout.spec.visible(hindsight).leaves if path not in goals]
    return [field for field in fields if field.inline.size]


class Mirror:
    def __init__(self, store: Store, hindsight: Hindsight | None, device: Device) -> None:
        # In the host's memory, all but frames are read fastest with the rest of their rows.
        self.fields = [field for field in mirrored_fields(store.layout, hindsight) if field.frame or not device.is_host]
        self._store = store
        self._device = device
        self._tables: dict[str, Tensor] = {}
        self._allocate()

    def gather(self, columns: Columns, padded: bool) -> None:
        """Replace the columns of its fields, which hold slots, by the entry `ON_DEVICE` with their values."""
        self._catch_up()
        tensors: dict[str, Tensor] = {}
        for field in self.fields:
            names = columns_of(field, columns)
            slots = [columns.pop(name) for name in names]
            values = self._device.take(self._tables[field.name], slots, field.inline, padded)
            tensors.update(zip(names, values, strict=True))
        columns[ON_DEVICE] = Gathered(self._device, tensors)  # type: ignore[assignment]

    def take_over(self, rows: np.ndarray, tensors: Mapping[str, Tensor]) -> None:
        """Fill the tables of some fields from bytes on the device, for `rows`, if those are the store's newest."""
        store = self._store
        first = store.head - len(rows)
        slots = np.arange(first, store.head) % len(store.rows)
        if first >= store.tail and all((store.rows[name][slots] == rows[name]).all() for name in ("episode", "step")):
            self._catch_up(tensors)

    def _allocate(self) -> None:
        self._rows = self._store.rows
        self._head = 0  # the tables have the rows before this position
        self._tables.clear()  # first, so that the device need not hold both
        for field in self.fields:
            unit = _unit(field)
            self._tables[field.name] = self._device.table(len(self._rows), field.inline.size // unit.itemsize, unit)

    def _catch_up(self, newest: Mapping[str, Tensor] = {}) -> None:
        """`newest` has the last rows of some fields, which need not come from the host."""
        store = self._store
        if store.rows is not self._rows:  # it has grown
            self._allocate()
        if self._head == store.head:
            return
        size = len(self._rows)
        for field in self.fields:
            position = max(self._head, store.tail)
            given = newest.get(field.name)
            stop = store.head if given is None else store.head - len(given)
            while position < stop:
                slot = position % size
                count = min(stop - position, size - slot, COPIED_BYTES // field.inline.size + 1)
                self._device.write(self._tables[field.name], slot, self._values(field, slot, slot + count))
                position += count
            if given is not None:
                slot = stop % size
                self._device.copy(self._tables[field.name], slot, given[: size - slot])
                self._device.copy(self._tables[field.name], 0, given[size - slot :])
        self._head = store.head

    def _values(self, field: Field, start: int, stop: int) -> np.ndarray:
        """Return the rows of a field's table for some slots. Unless they are frames, they are a view of the store."""
        rows = self._rows[start:stop]
        if field.frame:
            assert self._store.frames
            values = self._store.frames.pixels(rows[field.name], field.frame.size)
        else:
            values = rows[:, None].view(np.uint8)[:, field.offset : field.offset + field.size]
        return values.view(_unit(field))


def _unit(field: Field) -> np.dtype:
    """The type of a table's elements. A GPU gathers words faster than bytes, but they must be aligned."""
    offset = 0 if field.frame else field.offset
    return np.dtype(np.uint8 if offset % 4 or field.inline.size % 4 else np.int32)


def join_gathered(
    parts: Sequence[Columns], places: Sequence[np.ndarray], layout: Layout
) -> tuple[list[Columns], Gathered]:
    """Take the columns that belong on a device out of several shards' draws, and put their rows at their places there.

    A shard with no mirror has drawn those columns on the host.
    """
    first: Any = next(part[ON_DEVICE] for part in parts if ON_DEVICE in part)
    device = first.device
    every_place = np.concatenate(places)
    order = every_place.argsort() if (np.diff(every_place) < 0).any() else None
    tensors = {}
    for name in first.tensors:
        columns = [_tensor_of(part, name, device, layout) for part in parts]
        tensors[name] = device.join(columns, order)
    rests = [{name: part[name] for name in part if name != ON_DEVICE and name not in tensors} for part in parts]
    if not all(FRAMES in rest for rest in rests):  # no column that is left refers to frames
        for rest in rests:
            rest.pop(FRAMES, None)
    return rests, Gathered(device, tensors)


def _tensor_of(part: dict[str, Any], name: str, device: Device, layout: Layout) -> Tensor:
    if ON_DEVICE in part:
        return part[ON_DEVICE].tensors[name]
    column = part[name]
    if column.dtype != REF:
        return device.upload(column.copy())  # what came through Ray is read-only
    frame = layout.frames["obs/" + name.partition("/")[2]]
    pixels = decode(column.ravel(), part[FRAMES], frame.size, threads=True)
    return device.upload(pixels.view(frame.dtype).reshape(column.shape + frame.shape))
