"""The iterator that `batches` returns."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple, Self

from distreplay.replay.routing.outbox import Call
from distreplay.replay.routing.sampler import Bundle, Sampler
from distreplay.replay.storage.drawing import DrawRequest, Totals
from distreplay.replay.storage.rows import Columns, slice_rows
from distreplay.replay.storage.shard import Shard

MAX_BUNDLE_BYTES = 8_000_000
FEW_SHARDS = 4  # with more, the calls are much of a batch's cost, and bundles are thinned
LEAST_THINNED = 32  # batches. Thinning costs a bundle one or so.
WARN_SECONDS = 30.0
_PAUSE = 0.02  # between questions to empty shards

log = logging.getLogger(__name__)


class Starved(Enum):
    """Why there is no batch."""

    EMPTY = "the buffer holds no step to draw"
    NO_WINDOW = "the buffer holds no window of that many steps"
    NO_ANSWER = "a shard has not answered"


class Pace(NamedTuple):
    """How batches are fetched: a call has a cost of its own, so it asks each shard for a bundle of them."""

    bundle: int  # batches
    lead: int  # the next bundle is asked for when this many batches are left before it; 0: when it is needed
    is_thinned: bool = False  # a bundle follows the masses in its own answers, so it may be twice as large

    @classmethod
    def within(cls, max_staleness: int, batch_bytes: int, shards: int) -> Self:
        """Choose the largest bundle that leaves a lead of half a bundle, and a lead of up to two.

        Many shards each draw little of a bundle, so a shorter lead does for them.
        """
        if shards > FEW_SHARDS and LEAST_THINNED <= max_staleness <= 2 * MAX_BUNDLE_BYTES // batch_bytes:
            lead = max_staleness // 8
            return cls(max_staleness - lead, lead, is_thinned=True)
        bundle = max(min(2 * max_staleness // 5, MAX_BUNDLE_BYTES // batch_bytes), 1)
        if 5 * bundle <= max_staleness:
            return cls(bundle, 2 * bundle)
        return cls(bundle, max(min(max_staleness - 2 * bundle, bundle), 0))

    @property
    def staleness(self) -> int:
        """The most batches until a change shows.

        A change that just misses a request meets the next, a bundle later. The new masses come with its answer, which
        is opened after the lead. Unless that is thinned, the first request from then on is split by them, and is opened
        a lead after that.
        """
        if not self.lead:
            return 0
        if self.is_thinned:
            return self.bundle + self.lead
        return self.bundle + math.ceil(self.lead / self.bundle) * self.bundle + self.lead


class Batches:
    """Yields batches for ever, and waits while there is nothing to draw. From remote shards it fetches ahead."""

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
        pace = Pace.within(max_staleness if self._router.remote else 0, batch_bytes, self._router.shards)
        self._bundle = pace.bundle
        self._lead = pace.lead
        self._is_thinned = pace.is_thinned
        self.staleness = pace.staleness  # batches, at most, until a change shows
        self._in_flight: deque[Bundle] = deque()
        self._totals: list[Totals] = []
        self._totals_calls: list[Call[Totals] | None] = []
        self._columns: Columns = {}
        self._count = 0  # of the batches in `_columns`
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
        try:
            if not self._left and not self._refill(time.monotonic() + timeout):
                return None
            while self._left + self._bundle * len(self._in_flight) <= self._lead:
                self._request_bundle(0)
        except Exception:
            self.close()  # or priority updates would wait for a next request that may never come
            raise
        if self._bundle == 1:
            columns = self._columns.copy()  # `finish` changes it
        else:
            start = (self._count - self._left) * self._size
            columns = slice_rows(self._columns, start, start + self._size)
        batch = self._finish(columns)
        self._left -= 1  # last, so that a batch whose beta was refused is the next one again
        return batch

    @property
    def sampler(self) -> Sampler:
        return self._sampler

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

    def _refill(self, deadline: float) -> bool:
        if self._may_fail:
            return self._sampler.attempt(self._fetch, deadline)
        return self._fetch(deadline, self._sampler.marked)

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
            if not self._in_flight:
                if not (self._lead and self._totals) and not self._refresh(deadline, attempt):
                    return False
                self._request_bundle(attempt)
            if not self._router.wait(self._in_flight[0].calls, deadline - time.monotonic()):
                return False
            with self._lock:
                bundle = self._in_flight.popleft()
                if self._is_thinned:
                    bundle.thin()
                columns, self._totals = bundle.merge()
                if columns is not None:
                    self._columns = columns
                    self._count = self._left = bundle.split.batches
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

    def _request_bundle(self, attempt: int) -> None:
        with self._lock:
            if self._lead and not self._open:
                self._open = True
                self._router.prefetchers += 1
            split = self._sampler.split(self._totals, self._size, self._bundle)
            self._in_flight.append(Bundle(self._sampler, self._request, split, attempt))
