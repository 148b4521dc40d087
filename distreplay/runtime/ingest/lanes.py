"""Storing messages within a fixed amount of memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from distreplay.runtime.ingest.refusal import Refusal

WAIT_SECONDS = 20.0  # for a turn, after which the actor is told to ask again


class Lane:
    """Messages take their turns in the order in which they came, and as many at once as fit in `room` bytes.

    One `thread` reads them all, since the allocator keeps for each thread some of the memory that it has freed.
    """

    def __init__(self, room: int) -> None:
        self.thread = ThreadPoolExecutor(1, "ingest reader")
        self._free = room
        self._head = asyncio.Lock()  # held by the first in line
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def turn(self, size: int) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(WAIT_SECONDS), self._head:
                while self._free < size:
                    self._freed.clear()
                    await self._freed.wait()
                self._free -= size
        except TimeoutError:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The run is busy storing other messages.") from None
        try:
            yield
        finally:
            self._free += size
            self._freed.set()
