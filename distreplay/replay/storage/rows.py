"""Reading fields out of packed rows."""

from collections.abc import Sequence

import numpy as np

from distreplay.replay.frames.refs import REF, shift
from distreplay.replay.storage import kernels
from distreplay.replay.storage.layout import Field

IDENTITY = Field("episode", (), np.dtype(np.int64), 0, 8), Field("step", (), np.dtype(np.int32), 8, 4)

_BYTE = np.dtype(np.uint8)

Columns = dict[str, np.ndarray]

# Importance weights are made from two columns of a draw: N·P within the row's own store (so that demonstrations
# keep their share of the loss), and the smallest N·P that any row could have had.
RELATIVE_PROB = "relative_prob"
MIN_RELATIVE_PROB = "min_relative_prob"

# A shard's draw has references in place of its images, and under this name the bytes that they point into.
FRAMES = "frames"

# A shard with a mirror gives the columns that it gathered on a device under this name, as one `Gathered`.
ON_DEVICE = "on_device"


def pool_frames(parts: Sequence[Columns]) -> tuple[list[Columns], np.ndarray]:
    """Take the frames out of several draws and join them. The draws that are returned refer to the joined frames."""
    moved = []
    offset = 0
    for part in parts:
        moved.append({name: column for name, column in part.items() if name != FRAMES})
        for name, column in part.items():
            if column.dtype == REF:
                moved[-1][name] = refs = column.copy()
                shift(refs, offset)
        offset += len(part[FRAMES])
    return moved, np.concatenate([part[FRAMES] for part in parts])


def columns_of(field: Field, columns: Columns) -> list[str]:
    """Return the names under which a draw has an observation field."""
    return [name for name in (field.name, "next_" + field.name, "final_" + field.name) if name in columns]


def slice_rows(columns: Columns, start: int, stop: int) -> Columns:
    """Return views of some rows of a draw."""
    return {name: column if name == FRAMES else column[start:stop] for name, column in columns.items()}


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a flat view of a C-ordered array's bytes, which kernels take whatever its dtype."""
    return np.ndarray(array.nbytes, _BYTE, array)


def read(words: np.ndarray, field: Field, slots: np.ndarray) -> np.ndarray:
    """Read one field as it is stored, shaped (*slots.shape, *field.shape). A slot of -1 gives zeros."""
    out = np.empty(slots.shape + field.shape, field.dtype)
    kernels.gather(words, slots.ravel(), field.offset, field.size, as_bytes(out))
    return out


def observe(words: np.ndarray, field: Field, slots: np.ndarray) -> np.ndarray:
    """Read one field like `read`, and rebuild a frame stack from the rows before each slot."""
    return read(words, field, observed_slots(words, field, slots))


def observed_slots(words: np.ndarray, field: Field, slots: np.ndarray) -> np.ndarray:
    """Return the slots that a field's observations are read from. Those of a frame stack have one more axis."""
    if not field.stack:
        return slots
    return kernels.history_slots(words, slots.ravel(), field.stack, True).reshape(*slots.shape, field.stack)


class ReadAll:
    """Reads many unstacked fields in one call: `now` at each slot, and `later`, as `next_<name>`, at another."""

    def __init__(self, now: Sequence[Field], later: Sequence[Field]) -> None:
        self._parts = [(field, False) for field in now] + [(field, True) for field in later]
        self._count = -1

    def __call__(
        self, words: np.ndarray, slots: np.ndarray, following: np.ndarray, rows: np.ndarray | None, new: Columns
    ) -> Columns:
        """In some `rows`, the fields that are read at both slots take any `new` values, by the field's name."""
        if len(slots) != self._count:
            self._prepare(len(slots))
        out = np.empty(self._bytes, np.uint8)
        kernels.gather_all(words, slots, following, self._plan, out)
        for name, values in new.items():
            if place := self._places.get(name):
                kernels.put_rows_twice(out, *place, rows, as_bytes(values))
        return {name: np.ndarray(shape, dtype, out, start) for name, shape, dtype, start in self._views}

    def _prepare(self, count: int) -> None:
        plan = []
        self._views = []
        self._bytes = 0
        self._count = count
        for field, later in self._parts:
            plan.append((later, field.offset, field.size, self._bytes))
            self._views.append(("next_" * later + field.name, (count, *field.shape), field.dtype, self._bytes))
            self._bytes += -(-count * field.size // 64) * 64
        self._plan = np.array(plan, np.int64)
        starts = {name: start for name, _, _, start in self._views}
        self._places = {f.name: (starts[f.name], starts["next_" + f.name], f.size) for f, later in self._parts if later}
