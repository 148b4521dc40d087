"""Changing what a shard holds: new rows, priorities, and the episodes that are set aside."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from distreplay.replay.storage.block import Block, blank
from distreplay.replay.storage.counts import Counts
from distreplay.replay.storage.helped import segments_to_keep
from distreplay.replay.storage.store import Store
from distreplay.replay.storage.unsaved import OpenSaves

PriorityUpdate = tuple[str, np.ndarray, np.ndarray]  # a priority's name, keys, and values with eps added


class Receipt(NamedTuple):
    """A shard's answer to a push. The push is acknowledged once a receipt's `durable` has reached this one's `head`."""

    head: int  # the position after the newest row
    durable: int  # the journal has the rows before this position. With no journal, it is `head`.
    problem: str | None = None  # why the journal cannot write
    lasting: bool = False  # whether waiting will not mend that


class Storer:
    """Writes to a store. A save that is under way first gets to copy what a write would take from it."""

    def __init__(self, store: Store, saves: OpenSaves, counts: Counts) -> None:
        self._store = store
        self._saves = saves
        self._counts = counts
        self._durable: int | None = None  # None: there is no journal
        self._problem: str | None = None
        self._lasting = False

    def write(self, block: Block) -> None:
        store = self._store
        if store.person:
            for segment in segments_to_keep(store, block):
                self._saves.before_eviction(segment.stop)
                store.move_to_head(segment)
        if self._saves.by_id:
            self._saves.before_eviction(store.tail_after(block))
        store.write(block)

    def update(self, updates: Sequence[PriorityUpdate]) -> None:
        for name, keys, values in updates:
            # Arrays that came through Ray are read-only, for which Numba would compile the kernels again.
            if not (keys.flags.writeable and values.flags.writeable):
                keys = keys.copy()
                values = values.copy()
            slots, gone, padding = self._store.slots(keys)
            if gone:
                self._counts.stale_updates += gone - padding
                values = values[slots >= 0]
                slots = slots[slots >= 0]
            self._counts.updates += len(slots)
            if self._saves.by_id:
                self._saves.before_update(name, slots)
            self._store.update(name, slots, values)

    def set_aside(self, episodes: Collection[int], journal_anyway: bool = False) -> int:
        store = self._store
        if store.set_aside(episodes) or journal_anyway:
            self._make_journal_write()
        return int(store.aside.holds[store.slots_of(episodes)].sum())

    def put_back(self, episodes: Collection[int]) -> int:
        store = self._store
        if store.put_back(episodes):
            self._make_journal_write()
        return int(store.is_drawable(store.slots_of(episodes)).sum())

    def receipt(self) -> Receipt:
        head = self._store.head
        durable = head if self._durable is None else self._durable
        return Receipt(head, durable, self._problem, self._lasting)

    def acknowledge(self, durable: int, problem: str | None, lasting: bool) -> None:
        self._durable = max(self._durable or 0, durable)
        self._problem = problem
        self._lasting = lasting

    def _make_journal_write(self) -> None:
        """A journal writes a shard's state only with new rows, and acknowledges by their position. So add a blank."""
        if self._durable is not None:
            self.write(blank(1, self._store.rows.dtype, self._store.layout.spec.priorities))
