"""A ring of packed rows with its priorities.

A row's *position* counts all rows ever written; its *slot* is the position modulo the ring's size. Rows from
`tail` up to `head` are held.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from distreplay.replay.frames.refs import REF, collect
from distreplay.replay.frames.store import FrameStore
from distreplay.replay.spec import MAX_STEPS
from distreplay.replay.storage import kernels
from distreplay.replay.storage.aside import SetAside
from distreplay.replay.storage.block import Block, join, with_frames
from distreplay.replay.storage.layout import FLAGS, INTERVENED, PIECE, STEP, Layout
from distreplay.replay.storage.pool import Pool
from distreplay.replay.storage.rows import FRAMES, Columns
from distreplay.replay.storage.running_return import fill_running_returns

# The bits of a key, lowest first.
POSITION_BITS = 38
SHARD_BITS = 8
INCARNATION_BITS = 17

MAX_SHARDS = 2**SHARD_BITS - 1  # one more holds demonstrations
UNLIMITED = MAX_STEPS  # as a number of steps: the rest of any episode
FIRST_ROWS = 1024  # the most that a store with no capacity starts with
FIRST_BYTES = 2**26  # of those
SPARSE = 8  # rows held for each step of a pool, from which a tree finds its steps faster than trying slots does


def key_prefix(shard: int, incarnation: int) -> int:
    return (incarnation % 2**INCARNATION_BITS << SHARD_BITS | shard) << POSITION_BITS


def shard_of(keys: np.ndarray) -> np.ndarray:
    return keys >> POSITION_BITS & MAX_SHARDS


def as_words(rows: np.ndarray) -> np.ndarray:
    return np.ndarray((len(rows), rows.itemsize // 4), np.int32, rows)


class Store:
    """Holds the newest `capacity` rows, or with None all of them. It holds fewer where their frames find no room.

    The frames are in memory, or in the folder `disk`. Each step that is held is in one of three places:

    - `aside`, if its episode is set aside;
    - the pool `person`, if a person took it, and the store evicts and has a `demo_share`;
    - otherwise the pool `main`.
    """

    def __init__(self, layout: Layout, capacity: int | None, prefix: int = 0, disk: Path | None = None) -> None:
        self.layout = layout.stored
        self.capacity = capacity
        self.prefix = prefix
        self.frames = FrameStore(disk) if layout.frames else None
        self.tail = self.head = 0
        self.added = 0  # steps ever written; those that are neither in `size` nor `aside` were evicted
        self.interventions = 0  # of `size`, the steps that a person took
        self.person: Pool | None = None  # made when its first step comes
        self.has_pieces = False
        self.max_window = UNLIMITED  # the longest window that no cut has shortened
        self._allocate(capacity or min(FIRST_ROWS, FIRST_BYTES // self.layout.dtype.itemsize + 1))

    def start_at(self, position: int, rows: int) -> None:
        """Prepare an empty store to take `rows` saved rows, even past its capacity, from `position` on."""
        self.tail = self.head = position
        if rows > len(self.rows):
            self._allocate(rows)

    @property
    def pools(self) -> list[Pool]:
        return [self.main, self.person] if self.person else [self.main]

    @property
    def size(self) -> int:
        """The steps that can be drawn."""
        return sum(pool.size for pool in self.pools)

    @property
    def evicted(self) -> int:
        return self.added - self.size - self.aside.steps

    def is_drawable(self, slots: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return whether each slot holds a step that can be drawn."""
        in_main = self.main.drawable[slots]
        return in_main | self.person.drawable[slots] if self.person else in_main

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
        self.layout.check_rows(block.rows)
        head = self.head + len(block.rows)
        if self.capacity is None and head > len(self.rows):
            self._grow(2 * head)
        tail = self.tail_after(block, past_capacity)
        if self.frames and self.capacity and tail > max(self.tail, head - self.capacity):
            self.frames.warn_of_eviction(head - tail, self.capacity)
        self.added += self._append(block, tail)

    def move_to_head(self, segment: range) -> None:
        """Make the rows at these positions the newest, with their priorities. All rows before them are evicted."""
        parts = []
        start = segment.start
        while start < segment.stop:
            parts.append(self.read(start, segment.stop, FIRST_BYTES))
            start += len(parts[-1].rows)
        self._append(join(parts), segment.stop)

    def set_aside(self, episodes: Collection[int]) -> int:
        """Stop drawing from the episodes with these ids. Returns how many steps could be drawn until now."""
        self.aside.remember(episodes, self.head)
        slots = self._withdraw(self.slots_of(episodes))
        self.aside.add(slots)
        return len(slots)

    def put_back(self, episodes: Collection[int]) -> int:
        """Undo `set_aside`. Returns how many steps can be drawn again."""
        for episode in episodes:
            self.aside.episodes.pop(episode, None)
        slots = self.aside.remove(self.slots_of(episodes))
        self._admit(slots)
        return len(slots)

    def slots_of(self, episodes: Collection[int]) -> np.ndarray:
        """Return the slots of the rows that are held of the episodes with these ids."""
        slots = self._slots(self.tail, self.head if episodes else self.tail)
        return slots[np.isin(self.rows["episode"][slots], list(episodes))]

    def update(self, name: str, slots: np.ndarray, values: np.ndarray) -> None:
        """Set one priority of some rows."""
        self.priorities[name].update(slots, values)
        if self.person:
            self.person.priorities[name].values_changed(slots)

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

    def draw(
        self, pool: Pool, by: str | None, length: int, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw windows from a pool that has some. Returns the first slot of each, and its probability in the pool."""
        if by is None and length == 1 and pool.size * SPARSE >= self.head - self.tail:
            return self._draw_by_rejection(pool, count, rng), np.full(count, 1 / pool.size)
        return pool.priorities[by].tree(length).draw(count, rng)

    def draw_any(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the slots of `count` steps uniformly from all pools."""
        if not (self.person and self.person.size):
            return self.draw(self.main, None, 1, count, rng)[0]
        of_person = rng.random(count) * self.size < self.person.size
        slots = np.empty(count, np.int64)
        for pool, chosen in ((self.main, ~of_person), (self.person, of_person)):
            if chosen.any():
                slots[chosen] = self.draw(pool, None, 1, int(np.count_nonzero(chosen)), rng)[0]
        return slots

    def keys(self, slots: np.ndarray) -> tuple[np.ndarray, int]:
        """Return the keys of some slots, and the sum of their ages in rows."""
        keys, distance = kernels.keys_of(slots, self.prefix, self.tail, len(self.rows))
        return keys, (self.head - 1 - self.tail) * len(slots) - distance

    def slots(self, keys: np.ndarray) -> tuple[np.ndarray, int, int]:
        """Return each key's slot (-1 if its row is not held), the number of -1s, and how many keys were padding."""
        return kernels.slots_of(keys, self.prefix, self.tail, self.head, len(self.rows))

    def spans(self, array: np.ndarray, start: int, stop: int) -> list[np.ndarray]:
        """Return views of a per-row array over a range of positions: one, or two across the wrap."""
        first = start % len(array)
        count = stop - start
        wrapped = first + count - len(array)
        return [array[first : first + count], array[:wrapped]] if wrapped > 0 else [array[first : first + count]]

    def _slots(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) % len(self.rows)

    def _draw_by_rejection(self, pool: Pool, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the slots of `count` steps uniformly, which this way needs no tree."""
        held = self.head - self.tail
        slots = np.empty(count, np.int64)
        found = 0
        while found < count:
            tries = min(int((count - found) * 1.05 * held / pool.size) + 8, 1 << 22)
            found = kernels.pick_drawable(pool.drawable, self.tail, held, rng.random(tries), slots, found)
        return slots

    def _append(self, block: Block, tail: int) -> int:
        """Write a block at the head, and evict the rows before the position `tail`. Returns the block's steps."""
        rows, priorities, frames = block
        if self.frames:
            rows = self.frames.append(rows.view(self.rows.dtype), frames, self.head)  # first, as a disk may refuse
            self._evict(min(tail, self.head))
            self.frames.drop(tail)
        elif len(self.rows) != self.capacity or self.interventions or self.person or self.aside.steps:
            self._evict(min(tail, self.head))  # or else the rows that go are those of `main` that are overwritten

        new = as_words(np.ascontiguousarray(rows))
        skip = max(tail - self.head, 0)
        start = self.head + skip
        head = self.head + len(new)
        slot = start % len(self.rows)
        change, steps, flags = kernels.append(self.words, self.main.drawable, new, skip, slot)
        self.main.size += change
        if flags & PIECE:
            self.has_pieces = True
            self.max_window = kernels.max_window(new, self.max_window)
        for name, priority in self.priorities.items():
            priority.rows_written(slot, len(new) - skip, None if name is None else priorities[name][skip:])
        spec = self.layout.spec
        if self.to_go is not None:
            kernels.fill_to_go(self.words, self.to_go, tail, start, head, float(spec.gamma), *spec.step_bounds)
        if self.running is not None:
            fill_running_returns(self.words, self.running, tail, start, head, float(spec.gamma), *spec.step_bounds)
        self.tail = tail
        self.head = head
        if flags & INTERVENED or self.aside.episodes:
            self._sort_new_steps(self._slots(start, head))
        if self.layout.spec.history:
            self._stop_drawing_without_history()
        return steps

    def _sort_new_steps(self, slots: np.ndarray) -> None:
        """Of rows that were just written into `main`, take out a person's steps and those that are set aside."""
        late = slots[np.isin(self.rows["episode"][slots], list(self.aside.episodes))]
        self.aside.add(self.main.remove(late))
        self.aside.remember(np.unique(self.rows["episode"][late]).tolist(), self.head)
        self.aside.forget_before(self.tail)
        marked = self._is_intervention(slots)
        if marked.any() and self.capacity and self.layout.spec.demo_share:
            self.person = self.person or Pool(self.words, self.layout.spec, self.main)
            self.main.tell_other_side(slots)
        self._admit(self.main.remove(slots[marked]))

    def _is_intervention(self, slots: np.ndarray) -> np.ndarray:
        return self.words[slots, FLAGS] & INTERVENED != 0

    def _admit(self, slots: np.ndarray) -> None:
        """Put steps that are in no pool into theirs."""
        marked = self._is_intervention(slots)
        self.interventions += int(marked.sum())
        if self.person:
            self.person.add(slots[marked])
            slots = slots[~marked]
        self.main.add(slots)

    def _withdraw(self, slots: np.ndarray) -> np.ndarray:
        """Take rows out of their pools. Returns the slots of those that were in one."""
        removed = self.main.remove(slots)
        if self.person:
            removed = np.concatenate((removed, self.person.remove(slots)))
        if self.interventions:
            self.interventions -= int(self._is_intervention(removed).sum())
        return removed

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
        if len(slots):
            self._withdraw(slots)
            if self.aside.steps:
                self.aside.remove(slots)

    def _allocate(self, size: int) -> None:
        self.rows = np.zeros(size, self.layout.dtype)
        self.words = as_words(self.rows)
        # Each row's return-to-go under its stored rewards. It is not saved, as a load may change gamma or the clipping.
        self.to_go = np.zeros(size, np.float32) if self.layout.spec.derived.return_to_go else None
        self.running = np.zeros(size, np.float32) if self.layout.spec.running_return else None  # its running return
        self.main = Pool(self.words, self.layout.spec)
        self.priorities = self.main.priorities  # their values are those of all rows
        self.aside = SetAside(size)

    def _grow(self, size: int) -> None:
        """Move to larger arrays. Only a store that never evicts grows: its slots are its positions, in one pool."""
        words = self.words
        to_go = self.to_go
        running = self.running
        main = self.main
        aside = self.aside
        self._allocate(size)
        self.words[: len(words)] = words
        self.main.drawable[: len(words)] = main.drawable
        self.main.size = main.size
        self.aside.add(np.flatnonzero(aside.holds))
        self.aside.episodes = aside.episodes
        if self.to_go is not None:
            self.to_go[: len(words)] = to_go
        if self.running is not None:
            self.running[: len(words)] = running
        for name, priority in self.priorities.items():
            priority.rows_written(0, self.head, None if name is None else main.priorities[name].values[: self.head])
