"""Keeping the rows that a save has yet to read, while new rows overwrite them."""

from __future__ import annotations

import time
from collections import deque

import numpy as np

from distreplay.replay.storage.store import Store

ABANDONED_SECONDS = 120.0  # a save that reads nothing for this long is taken to have died


class UnsavedRows:
    """The rows from position `start` up to `stop` that one save reads in order.

    A row is copied only when it is about to be evicted unread, so a save that outruns the inserts takes no memory.
    """

    def __init__(self, start: int, stop: int) -> None:
        self._next, self._stop = start, stop
        self._safe = start  # the rows before this position have been read or copied
        self._copies: deque[np.ndarray] = deque()
        self._read_at = time.monotonic()

    def abandoned(self) -> bool:
        return time.monotonic() - self._read_at > ABANDONED_SECONDS

    def set_aside(self, store: Store, tail: int) -> None:
        """Copy the unread rows that go when the store's tail moves to `tail`."""
        if self._safe < (stop := min(tail, self._stop)):
            self._copies.extend(span.copy() for span in store.spans(store.rows, self._safe, stop))
            self._safe = stop

    def take(self, start: int, stop: int) -> list[np.ndarray]:
        """Mark the rows up to `stop` as read, and hand over the copies among them. The last may run past `stop`."""
        assert start == self._next
        spans = []
        while self._copies and start < stop:
            spans.append(self._copies.popleft())
            start += len(spans[-1])
        self._next, self._safe, self._read_at = max(start, stop), max(self._safe, stop), time.monotonic()
        return spans
