"""The iterator that `batches` returns."""

import logging
import time
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any, Self

from distreplay.replay.routing.outbox import Call
from distreplay.replay.routing.sampler import Bundle, Sampler
from distreplay.replay.storage.drawing import DrawRequest, Totals
from distreplay.replay.storage.rows import Columns, slice_rows
from distreplay.replay.storage.shard import Shard

IN_FLIGHT = 2  # bundles
MAX_BUNDLE_BYTES = 8_000_000
WARN_SECONDS = 30.0
_PAUSE = 0.02  # between questions to empty shards

log = logging.getLogger(__name__)


class Starved(Enum):
    """Why there is no batch."""

    EMPTY = "the buffer holds no step to draw"
    NO_WINDOW = "the buffer holds no window of that many steps"
    NO_ANSWER = "a shard has not answered"


class Batches:
    """Yields batches for ever, and waits while there is nothing to draw.

    From remote shards it fetches bundles ahead. A change reaches a shard with the next request, its new mass
    comes back with the answer, and a later request uses that mass: so it shows within 2·IN_FLIGHT + 2 bundles.
    """

    def __init__(
        self, sampler: Sampler, request: DrawRequest, size: int, max_staleness: int, finish: Callable[[Columns], Any]
    ) -> None:
        self._sampler = sampler
        self._router = sampler.router
        self._lock = sampler.router.lock
        self._request = request
        self._size = size
        self._finish = finish
        self._may_fail = sampler.may_fail_midway(request)
        batch_bytes = size * sampler.plan.layout.drawn_bytes(request.length, request.ends_only, decode=False)
        span = 2 * IN_FLIGHT + 2
        self._ahead = self._router.remote and max_staleness >= span
        self._bundle = max(min(max_staleness // span, MAX_BUNDLE_BYTES // batch_bytes), 1) if self._ahead else 1
        self.staleness = span * self._bundle if self._ahead else 0  # batches, at most, until a change shows
        self._in_flight: deque[Bundle] = deque()
        self._totals: list[Totals] = []
        self._totals_calls: list[Call[Totals] | None] = []
        self._columns: Columns = {}
        self._left = 0
        self._open = False  # whether it counts among the router's prefetchers

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        waited = 0.0
        while (batch := self.get(WARN_SECONDS)) is None:
            waited += WARN_SECONDS
            log.warning("batches() has waited %d s: %s.", waited, self.waiting_for())
        return batch

    def get(self, timeout: float) -> Any:
        """Return the next batch, or None after `timeout` seconds. Calls in flight are kept for the next try."""
        if not self._left:
            deadline = time.monotonic() + timeout
            try:
                came = self._sampler.attempt(self._fetch, deadline) if self._may_fail else self._fetch(deadline, 0)
            except Exception:
                self.close()  # or priority updates would wait for a next request that may never come
                raise
            if not came:
                return None
        start = (self._bundle - self._left) * self._size
        batch = self._finish(slice_rows(self._columns, start, start + self._size))
        self._left -= 1  # last, so that a batch whose beta was refused is the next one again
        return batch

    @property
    def totals(self) -> list[Totals]:
        """What each shard held when it last answered."""
        return self._totals

    def starved(self) -> Starved:
        """Return why `get` last gave None."""
        if not self._totals or not self._router.any_up() or any(totals.mass for totals in self._totals):
            return Starved.NO_ANSWER
        return Starved.NO_WINDOW if self._request.unit > 1 else Starved.EMPTY

    def waiting_for(self) -> str:
        """Describe `starved` for a log."""
        return self.starved().value.replace("that many", str(self._request.length))

    def close(self) -> None:
        """Send the priority updates that were waiting for a request."""
        with self._lock:
            if self._open:
                self._open = False
                self._router.prefetchers -= 1
                self._router.flush()
            self._in_flight.clear()

    def __del__(self) -> None:
        if self._open:
            self._router.prefetchers -= 1

    def _fetch(self, deadline: float, attempt: int) -> bool:
        """Wait for the next bundle of batches, and return whether it came by the deadline."""
        if len(self._router.handles) == 1 and not self._router.remote:
            with self._lock:
                columns, totals = self._sampler.draw_from_only_shard(self._request, self._size, attempt)
            self._totals = [totals]
            if columns is not None:
                self._columns = columns
                self._left = 1
        while not self._left:
            if not self._in_flight and not (self._ahead and self._totals) and not self._refresh(deadline, attempt):
                return False
            with self._lock:
                self._request_bundles(attempt)
            if not self._router.wait(self._in_flight[0].calls, deadline - time.monotonic()):
                return False
            with self._lock:
                columns, self._totals = self._in_flight.popleft().merge()
                if columns is not None:
                    self._columns = columns
                    self._left = self._bundle
                    if self._ahead:
                        self._request_bundles(attempt)
            if columns is None and not any(totals.mass for totals in self._totals):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_PAUSE)
        return True

    def _refresh(self, deadline: float, attempt: int) -> bool:
        """Ask the shards for their masses, and return whether all have answered by the deadline."""
        with self._lock:
            self._totals_calls = self._totals_calls or self._router.broadcast(Shard.totals, self._request, attempt)
        if not self._router.wait(self._totals_calls, deadline - time.monotonic()):
            return False
        calls = self._totals_calls
        self._totals_calls = []
        self._totals = self._router.receive_all(calls, Totals())
        return True

    def _request_bundles(self, attempt: int) -> None:
        if self._ahead and not self._open:
            self._open = True
            self._router.prefetchers += 1
        while len(self._in_flight) < (IN_FLIGHT if self._ahead else 1):
            split = self._sampler.split(self._totals, self._size, self._bundle)
            self._in_flight.append(Bundle(self._sampler, self._request, split, attempt))
