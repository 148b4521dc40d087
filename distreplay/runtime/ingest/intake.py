"""The driver's side of ingest. It stores the messages that the server has read, and counts their steps."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from distreplay.collecting.messages import RolloutResult
from distreplay.core.errors import ActorLost
from distreplay.core.rpc import ActorHandle
from distreplay.core.scorer import OUTCOME
from distreplay.core.tracked import Tracked
from distreplay.replay.journal.writer import Journal
from distreplay.replay.outside_ids import outside_id
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ingest.delivery import Delivery
from distreplay.runtime.ingest.messages import Arrival

THREADS = 32  # messages that wait for the journal at one time
NO_ROWS = Block(np.empty(0), {})

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    actor: str
    work: Callable[[Delivery], int]
    answer: Future[int]


class Intake:
    """The server's thread calls `submit` and `take_back`, and the driver's loop the rest.

    `handle_of` gives a shard's handle, or None while it cannot be called. Shards that are not `remote` are called
    from the driver's loop alone, as the learner draws from them there.
    """

    def __init__(
        self, plan: BufferPlan, handle_of: Callable[[int], ActorHandle[Shard] | None], journal: Journal, remote: bool
    ) -> None:
        self._plan, self._handle_of, self._journal = plan, handle_of, journal
        self._threads = ThreadPoolExecutor(THREADS, "ingest") if remote else None
        self.open = False  # whether the run takes steps now
        self.keeps_rows = False  # whether the arrivals from `take` still have their blocks
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._stored: queue.SimpleQueue[list[Arrival]] = queue.SimpleQueue()
        self._busy: set[str] = set()  # the actors that have a message under way
        self._lock = threading.Lock()
        # Of each actor's steps, how many are in the run's counters. Those that it started with are there already.
        self._counted: dict[str, int] = {}

    @property
    def idle(self) -> bool:
        return not self._busy and self._stored.empty()

    def submit(self, actor: str, arrivals: list[Arrival]) -> Future[int]:
        """The future gives how many of the actor's steps are safe, or raises `ActorLost` to have it try again."""
        return self._enqueue(actor, lambda delivery: self._store(delivery, actor, arrivals))

    def take_back(self, actor: str, first: int) -> Future[int]:
        """Set aside the episode that begins at the actor's step `first`. The future gives how many steps it has."""
        return self._enqueue(actor, lambda delivery: delivery.set_aside([outside_id(actor, first)]))

    def shut(self) -> None:
        with self._lock:
            self.open = False

    def take(self, wait: float = 0) -> list[Arrival]:
        """Return what has been stored since the last call.

        In one process, it waits for messages and stores them.
        """
        try:
            if not self._threads:
                self._deliver(self._jobs.get(timeout=wait))
        except queue.Empty:
            pass
        return [arrival for _ in range(self._stored.qsize()) for arrival in self._stored.get()]

    def close(self) -> None:
        self.shut()
        if self._threads:
            self._threads.shutdown()

    def _enqueue(self, actor: str, work: Callable[[Delivery], int]) -> Future[int]:
        with self._lock:
            if not self.open or not self._journal.started:
                raise ActorLost("The run is starting or ending, and takes no steps now.")
            if actor in self._busy:
                raise ActorLost("The actor's last message is still being stored.")
            self._busy.add(actor)
        job = _Job(actor, work, Future())
        job.answer.set_running_or_notify_cancel()
        if self._threads:
            self._threads.submit(self._deliver, job)
        else:
            self._jobs.put(job)
        return job.answer

    def _deliver(self, job: _Job) -> None:
        try:
            shards = [handle for shard in range(self._plan.stores) if (handle := self._handle_of(shard))]
            if len(shards) < self._plan.stores:
                raise ActorLost("A shard is being replaced.")
            answer = job.work(Delivery(self._plan, shards, job.actor, self._hurry))
        except Exception as error:
            self._busy.discard(job.actor)
            job.answer.set_exception(error)
        else:
            self._busy.discard(job.actor)
            job.answer.set_result(answer)

    def _store(self, delivery: Delivery, actor: str, arrivals: list[Arrival]) -> int:
        counted = self._counted.setdefault(actor, delivery.found)
        stored = delivery.store(arrivals)
        new = [arrival for arrival in arrivals if counted <= arrival.first < stored]
        if not self.keeps_rows:
            new = [replace(arrival, block=NO_ROWS) for arrival in new]
        self._stored.put(new)
        self._counted[actor] = max(counted, min(stored, arrivals[-1].stop))
        if spoiled := [arrival.spoiled for arrival in new if arrival.spoiled]:
            steps = sum(one.steps for one in spoiled)
            log.warning("%d steps of the actor %s are set aside: %s", steps, actor, spoiled[0].cause)
        return stored

    def _hurry(self) -> None:
        if not self._threads or not self.open:  # the driver's loop is waiting
            self._journal.hurry()


def as_result(arrivals: list[Arrival]) -> RolloutResult:
    """Describe some arrivals as a worker does its steps."""
    steps, tracked = sum(len(arrival.intervened) for arrival in arrivals), Tracked()
    ended = [arrival.outcome for arrival in arrivals if arrival.outcome]
    rows = [(one.score, one.length, np.nan if one.success is None else one.success) for one in ended]
    for arrival in arrivals:
        last = (np.arange(len(arrival.intervened)) == len(arrival.intervened) - 1) & (arrival.outcome is not None)
        for name, values in arrival.tracked.items():
            tracked.add(name, values, last)
    sums = tracked.take() | {"actors/intervention_rate": (float(sum(one.intervened.sum() for one in arrivals)), steps)}
    return RolloutResult(steps, pushed=steps, policy_updates=None, outcomes=np.array(rows, OUTCOME), tracked=sums)
