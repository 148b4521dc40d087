"""A ring of packed rows with its priorities.

A row's *position* counts all rows ever written; its *slot* is the position modulo the ring's size. Rows from
`tail` up to `head` are held.
"""

from pathlib import Path

import numpy as np

from distreplay.replay.frames.refs import REF, collect
from distreplay.replay.frames.store import FrameStore
from distreplay.replay.spec import MAX_STEPS
from distreplay.replay.storage import kernels
from distreplay.replay.storage.block import Block, with_frames
from distreplay.replay.storage.layout import STEP, Layout
from distreplay.replay.storage.priority import Priority
from distreplay.replay.storage.rows import FRAMES, Columns

POSITION_BITS, SHARD_BITS, INCARNATION_BITS = 38, 8, 17  # of a key, lowest first
MAX_SHARDS = 2**SHARD_BITS - 1  # one more holds demonstrations
UNLIMITED = MAX_STEPS  # as a number of steps: the rest of any episode
FIRST_ROWS, FIRST_BYTES = 1024, 2**26  # the most that a store with no capacity starts with


def key_prefix(shard: int, incarnation: int) -> int:
    return (incarnation % 2**INCARNATION_BITS << SHARD_BITS | shard) << POSITION_BITS


def shard_of(keys: np.ndarray) -> np.ndarray:
    return keys >> POSITION_BITS & MAX_SHARDS


def as_words(rows: np.ndarray) -> np.ndarray:
    return np.ndarray((len(rows), rows.itemsize // 4), np.int32, rows)


class Store:
    """Holds the newest `capacity` rows, or with None all of them. It holds fewer where their frames find no room.

    The frames are in memory, or in the folder `disk`.
    """

    def __init__(self, layout: Layout, capacity: int | None, prefix: int = 0, disk: Path | None = None) -> None:
        self.layout, self.capacity, self.prefix = layout.stored, capacity, prefix
        self.frames = FrameStore(disk) if layout.frames else None
        self.tail = self.head = 0
        self.size = 0  # steps that can be drawn
        self.added = 0  # steps ever written; those not in `size` were evicted
        self.has_pieces = False
        self.max_window = UNLIMITED  # the longest window that no cut has shortened
        self._allocate(capacity or min(FIRST_ROWS, FIRST_BYTES // self.layout.dtype.itemsize + 1))

    def start_at(self, position: int, rows: int) -> None:
        """Prepare an empty store to take `rows` saved rows, even past its capacity, from `position` on."""
        self.tail = self.head = position
        if rows > len(self.rows):
            self._allocate(rows)

    @property
    def bytes(self) -> int:
        """What the rows that are held take, with their frames."""
        frames = self.frames.held_bytes(self.rows[self._slots(self.tail, self.tail + 1)]) if self.frames else 0
        return int((self.head - self.tail) * self.layout.bytes_per_row()) + frames

    def tail_after(self, block: Block, past_capacity: bool = False) -> int:
        """Return the tail that writing this block next would leave."""
        if not self.capacity:
            return self.tail
        tail = self.tail if past_capacity else max(self.tail, self.head + len(block.rows) - self.capacity)
        return max(tail, self.frames.tail_for(len(block.frames))) if self.frames else tail

    def write(self, block: Block, past_capacity: bool = False) -> None:
        """Append a block, which has a value for each row under each priority."""
        rows, priorities, frames = block
        self.layout.check_rows(rows)
        head = self.head + len(rows)
        if self.capacity is None and head > len(self.rows):
            self._grow(2 * head)
        tail = self.tail_after(block, past_capacity)
        if self.frames:
            if self.capacity and tail > max(self.tail, head - self.capacity):
                self.frames.warn_of_eviction(head - tail, self.capacity)
            rows = self.frames.append(rows.view(self.rows.dtype), frames, self.head)  # first, as a disk may refuse
            self._evict(min(tail, self.head))
            self.frames.drop(tail)
        elif len(self.rows) != self.capacity:  # or else the rows that go are just those that are overwritten
            self._evict(min(tail, self.head))

        new = as_words(np.ascontiguousarray(rows))
        skip = max(tail - self.head, 0)
        slot = (self.head + skip) % len(self.rows)
        change, steps, pieces = kernels.append(self.words, self.drawable, new, skip, slot)
        self.size, self.added = self.size + change, self.added + steps
        if pieces:
            self.has_pieces, self.max_window = True, kernels.max_window(new, self.max_window)
        for name, priority in self.priorities.items():
            priority.rows_written(slot, len(new) - skip, None if name is None else priorities[name][skip:])
        if self.to_go is not None:
            gamma, bounds = float(self.layout.spec.gamma), self.layout.spec.step_bounds
            kernels.fill_to_go(self.words, self.to_go, tail, self.head + skip, head, gamma, *bounds)
        self.tail, self.head = tail, head
        if self.layout.spec.history:
            self._stop_drawing_without_history()

    def read(self, start: int, stop: int, max_bytes: int) -> Block:
        """Return the rows from position `start` on: at least one, and up to `stop`, the ring's end or `max_bytes`.

        Without frames, the block is made of views.
        """
        first = start % len(self.rows)
        rows = self.rows[first : first + min(stop - start, max(max_bytes // self.rows.itemsize, 1))]
        if self.frames:
            sizes = np.sum([rows[name]["size"] for name in self.layout.frames], 0) + rows.itemsize
            rows = rows[: max(sizes.cumsum().searchsorted(max_bytes, "right"), 1)]
        priorities = {name: self.priorities[name].values[first:][: len(rows)] for name in self.layout.spec.priorities}
        return with_frames(rows, priorities, self.frames.read) if self.frames else Block(rows, priorities)

    def add_frames(self, columns: Columns) -> Columns:
        """Add to a draw the frames that it refers to, each distinct one once."""
        if self.frames and (refs := [column for column in columns.values() if column.dtype == REF]):
            columns[FRAMES] = collect(refs, self.frames.read)
        return columns

    def draw_uniform(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the slots of `count` steps uniformly, by rejection sampling, which needs no tree."""
        held, found = self.head - self.tail, np.empty(0, np.int64)
        while len(found) < count:
            tries = min(int((count - len(found)) * 1.05 * held / self.size) + 8, 1 << 22)
            slots = (self.tail + (rng.random(tries) * held).astype(np.int64)) % len(self.rows)
            found = np.concatenate((found, slots[self.drawable[slots]]))
        return found[:count]

    def keys(self, slots: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the keys of some slots, and the sum of their ages in rows."""
        keys, distance = kernels.keys_of(slots, self.prefix, self.tail, len(self.rows))
        return keys, (self.head - 1 - self.tail) * len(slots) - distance

    def slots(self, keys: np.ndarray) -> tuple[np.ndarray, int, int]:
        """Return each key's slot (-1 if its row is not held), the number of -1s, and how many keys were padding."""
        return kernels.slots_of(keys, self.prefix, self.tail, self.head, len(self.rows))

    def spans(self, array: np.ndarray, start: int, stop: int) -> list[np.ndarray]:
        """Return views of a per-row array over a range of positions: one, or two across the wrap."""
        first, count = start % len(array), stop - start
        wrapped = first + count - len(array)
        return [array[first : first + count], array[:wrapped]] if wrapped > 0 else [array[first : first + count]]

    def _slots(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % len(self.rows)

    def _evict(self, tail: int) -> None:
        self._stop_drawing(self._slots(self.tail, tail))
        self.tail = tail
        self._stop_drawing_without_history()

    def _stop_drawing_without_history(self) -> None:
        """Steps whose earlier frames or actions are gone stay only as context for the steps after them."""
        history = self.layout.spec.history
        oldest = self._slots(self.tail, min(self.tail + history, self.head))
        self._stop_drawing(oldest[np.minimum(self.words[oldest, STEP], history) > np.arange(len(oldest))])

    def _stop_drawing(self, slots: np.ndarray) -> None:
        slots = slots[self.drawable[slots]]
        if len(slots):
            self.drawable[slots] = False
            self.size -= len(slots)
            for priority in self.priorities.values():
                priority.rows_dropped(slots)

    def _allocate(self, size: int) -> None:
        self.rows = np.zeros(size, self.layout.dtype)
        self.words = as_words(self.rows)
        self.drawable = np.zeros(size, bool)
        # Each row's return-to-go under its stored rewards. It is not saved, as a load may change gamma or the clipping.
        self.to_go = np.zeros(size, np.float32) if self.layout.spec.derived.return_to_go else None
        spec = self.layout.spec
        alphas = [(None, None), *((name, float(options.alpha)) for name, options in spec.priorities.items())]
        self.priorities = {name: Priority(self.words, self.drawable, alpha, spec.sequences) for name, alpha in alphas}

    def _grow(self, size: int) -> None:
        """Move to larger arrays. Only a store that never evicts grows, so its slots are its positions."""
        words, drawable, to_go, priorities = self.words, self.drawable, self.to_go, self.priorities
        self._allocate(size)
        self.words[: len(words)], self.drawable[: len(words)] = words, drawable
        if self.to_go is not None:
            self.to_go[: len(words)] = to_go
        for name, priority in self.priorities.items():
            priority.rows_written(0, self.head, None if name is None else priorities[name].values[: self.head])
