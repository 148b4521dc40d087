"""The rows that a save has yet to read from a store that goes on taking new ones."""

import time
from collections import deque
from typing import NamedTuple

from distreplay.replay.storage.block import Block, join
from distreplay.replay.storage.store import Store

ABANDONED_SECONDS = 120.0  # a save that reads nothing for this long is taken to have died


class SaveRequest(NamedTuple):
    id: int
    max_bytes: int  # about the most that one block holds
    copy: bool = False  # or else a block may be made of views, which hold only until the shard's next call


class UnsavedRows:
    """The rows from position `start` up to `stop`, which one save reads in order.

    A row is copied only when it is about to be evicted unread, so a save that outruns the inserts takes no memory.
    """

    def __init__(self, request: SaveRequest, start: int, stop: int) -> None:
        self._request, self._stop = request, stop
        self._safe = start  # the rows before this position have been read or copied
        self._copies: deque[Block] = deque()
        self._read_at = time.monotonic()

    @property
    def done(self) -> bool:
        return self._safe >= self._stop and not self._copies

    def abandoned(self) -> bool:
        return time.monotonic() - self._read_at > ABANDONED_SECONDS

    def set_aside(self, store: Store, tail: int) -> None:
        """Copy the unread rows that go when the store's tail moves to `tail`."""
        while self._safe < (stop := min(tail, self._stop)):
            self._copies.append(join([self._read(store, stop, self._request.max_bytes)]))

    def take(self, store: Store) -> Block:
        """Return the next rows: the copies first, and then those in the store."""
        self._read_at, room, blocks = time.monotonic(), self._request.max_bytes, list[Block]()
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
