"""What a save has yet to read from a store that goes on changing.

A value is copied only when it is about to change unread, so a save that outruns the changes takes no memory.
"""

import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from distreplay.replay.storage.block import Block, join
from distreplay.replay.storage.store import Store

ABANDONED_SECONDS = 120.0  # a save that reads nothing for this long is taken to have died


class SaveRequest(NamedTuple):
    id: int
    max_bytes: int  # about the most that one block holds
    copy: bool = False  # or else a block may be made of views, which hold only until the shard's next call


class UnsavedRows:
    """The rows from position `start` up to `stop`, which are read in order."""

    def __init__(self, request: SaveRequest, start: int, stop: int) -> None:
        self._request = request
        self._stop = stop
        self._safe = start  # the rows before this position have been read or copied
        self._copies: deque[Block] = deque()

    @property
    def done(self) -> bool:
        return self._safe >= self._stop and not self._copies

    def set_aside(self, store: Store, tail: int) -> None:
        """Copy the unread rows that go when the store's tail moves to `tail`."""
        while self._safe < (stop := min(tail, self._stop)):
            self._copies.append(join([self._read(store, stop, self._request.max_bytes)]))

    def take(self, store: Store) -> Block:
        """Return the next rows: the copies first, and then those in the store."""
        room = self._request.max_bytes
        blocks = list[Block]()
        while self._copies and room > 0:
            blocks.append(self._copies.popleft())
            room -= blocks[-1].nbytes
        if room > 0 and self._safe < self._stop:
            blocks.append(self._read(store, self._stop, room))
        return join(blocks) if len(blocks) > 1 or self._request.copy else blocks[0]

    def _read(self, store: Store, stop: int, max_bytes: int) -> Block:
        block = store.read(self._safe, stop, max_bytes)
        self._safe += len(block.rows)
        return block


class UnsavedPriority:
    """One priority of the rows that a store holds now, which is read in order."""

    def __init__(self, request: SaveRequest, store: Store, name: str) -> None:
        self._request = request
        self._name = name
        self._next = store.tail
        self._stop = store.head
        self._old: list[tuple[np.ndarray, np.ndarray]] = []  # positions and their values before each change

    @property
    def done(self) -> bool:
        return self._next >= self._stop

    def set_aside(self, store: Store, positions: np.ndarray) -> None:
        """Copy the unread values among those that are about to change."""
        if len(positions := positions[(positions >= self._next) & (positions < self._stop)]):
            self._old.append((positions, store.priorities[self._name].values[positions % len(store.rows)]))

    def take(self, store: Store) -> np.ndarray:
        start = self._next
        stop = min(self._next + max(self._request.max_bytes // 8, 1), self._stop)
        values = store.spans(store.priorities[self._name].values, start, stop)[0]
        self._next += len(values)
        if self._old or self._request.copy:
            values = values.copy()
        for positions, old in reversed(self._old):
            inside = (positions >= start) & (positions < self._next)
            values[positions[inside] - start] = old[inside]
        return values


class Save:
    """Some rows and `priorities` of a store, as they were when the save began."""

    def __init__(self, request: SaveRequest, store: Store, start: int, stop: int, priorities: Iterable[str]) -> None:
        self._store = store
        self._rows = UnsavedRows(request, start, stop)
        self._priorities = {name: UnsavedPriority(request, store, name) for name in priorities}
        self._read_at = time.monotonic()

    @property
    def over(self) -> bool:
        """Whether all has been read, or the reader has died."""
        done = self._rows.done and all(priority.done for priority in self._priorities.values())
        return done or time.monotonic() - self._read_at > ABANDONED_SECONDS

    def before_eviction(self, tail: int) -> None:
        store = self._store
        self._rows.set_aside(store, tail)
        for priority in self._priorities.values():
            priority.set_aside(store, np.arange(store.tail, min(tail, store.head)))

    def before_update(self, name: str, slots: np.ndarray) -> None:
        if priority := self._priorities.get(name):
            store = self._store
            priority.set_aside(store, store.tail + (slots - store.tail) % len(store.rows))

    def next_rows(self) -> Block | None:
        self._read_at = time.monotonic()
        return None if self._rows.done else self._rows.take(self._store)

    def next_priorities(self, name: str) -> np.ndarray:
        self._read_at = time.monotonic()
        return self._priorities[name].take(self._store)


class OpenSaves:
    """The saves of one store that are under way. Each must hear of a change before it is made."""

    def __init__(self) -> None:
        self.by_id: dict[int, Save] = {}

    def add(self, save_id: int, save: Save) -> None:
        self._forget_ended()
        self.by_id[save_id] = save

    def before_eviction(self, tail: int) -> None:
        self._forget_ended()
        for save in self.by_id.values():
            save.before_eviction(tail)

    def before_update(self, name: str, slots: np.ndarray) -> None:
        self._forget_ended()
        for save in self.by_id.values():
            save.before_update(name, slots)

    def _forget_ended(self) -> None:
        self.by_id = {save_id: save for save_id, save in self.by_id.items() if not save.over}
