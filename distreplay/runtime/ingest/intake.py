"""Between the server and the driver: it stores the messages that were read, and answers once they are counted.

If an actor were answered first, and ingest then died, the run would never count those steps.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from distreplay.checks.goals import ArrivalAudit
from distreplay.core.errors import ActorLost
from distreplay.core.tracked import Tracked
from distreplay.replay.outside_ids import outside_id
from distreplay.runtime.ingest.delivery import Delivery
from distreplay.runtime.ingest.exchange import Tally
from distreplay.runtime.ingest.messages import Arrival

THREADS = 32  # messages that wait for the journal at one time


@dataclass
class _Job:
    actor: str
    work: Callable[[], int] | None  # None once it is done, so that its rows are freed
    arrivals: list[Arrival]
    answer: Future[int] = field(default_factory=Future)
    result: int = 0
    tallies: list[Tally] = field(default_factory=list)


class Intake:
    """The server's thread calls `submit` and `take_back`, and the driver's calls do the rest.

    Shards that are not `remote` are called from `take` alone, as the learner draws from them on that thread.
    """

    def __init__(self, delivery: Delivery, audit: ArrivalAudit | None, remote: bool) -> None:
        self._delivery = delivery
        self._audit = audit
        self._threads = ThreadPoolExecutor(THREADS, "ingest") if remote else None
        self.error: Exception | None = None  # that the audit has found
        self._taking = False
        self._waiting: queue.SimpleQueue[_Job] = queue.SimpleQueue()  # for `take`, where there are no threads
        self._done: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._reported: list[_Job] = []
        self._busy: set[str] = set()  # the actors that have a message under way
        self._counted: dict[str, int] = {}  # where each actor's steps end that the driver has counted
        self._catching_up: Future[None] | None = None
        self._lock = threading.Lock()
        self._auditing = threading.Lock()

    @property
    def idle(self) -> bool:
        return not self._busy

    def counted(self, actor: str) -> int:
        """How many of an actor's steps are known to be safe and counted."""
        return self._counted.get(actor, 0)

    def submit(self, actor: str, arrivals: list[Arrival]) -> Future[int]:
        """The future gives how many of the actor's steps are safe, or raises `ActorLost` to have it try again."""
        return self._enqueue(_Job(actor, lambda: self._delivery.store(actor, arrivals), arrivals))

    def take_back(self, actor: str, first: int) -> Future[int]:
        """Set aside the episode that begins at the actor's step `first`. The future gives how many steps it has."""
        return self._enqueue(_Job(actor, lambda: self._delivery.set_aside([outside_id(actor, first)]), []))

    def set_taking(self, taking: bool) -> None:
        with self._lock:
            self._taking = taking

    def take(self, wait: float) -> list[Tally]:
        """Answer the messages that the last call returned. Then return new ones, after waiting `wait` s for any."""
        for job in self._reported:
            for tally in job.tallies:
                self._counted[job.actor] = max(tally.first + tally.steps, self.counted(job.actor))
            self._busy.discard(job.actor)
            job.answer.set_result(job.result)
        self._reported = []
        self._catch_up()
        with contextlib.suppress(queue.Empty):
            if self._threads:
                self._reported.append(self._done.get(timeout=wait))
            else:
                self._deliver(self._waiting.get(timeout=wait))
        self._reported += [self._done.get() for _ in range(self._done.qsize())]
        return [tally for job in self._reported for tally in job.tallies]

    def close(self) -> None:
        self.set_taking(False)
        self._delivery.close()
        if self._threads:
            self._threads.shutdown()

    def _catch_up(self) -> None:
        if not self._delivery.owes():
            return
        if not self._threads:
            self._delivery.catch_up()
        elif self._catching_up is None or self._catching_up.done():
            self._catching_up = self._threads.submit(self._delivery.catch_up)

    def _enqueue(self, job: _Job) -> Future[int]:
        with self._lock:
            if not self._taking:
                raise ActorLost("The run is starting or ending, and takes no steps now.")
            if job.actor in self._busy:
                raise ActorLost("The actor's last message is still being stored.")
            self._busy.add(job.actor)
        job.answer.set_running_or_notify_cancel()
        if self._threads:
            self._threads.submit(self._deliver, job)
        else:
            self._waiting.put(job)
        return job.answer

    def _deliver(self, job: _Job) -> None:
        assert job.work
        try:
            job.result = job.work()
            stored = [arrival for arrival in job.arrivals if arrival.first < job.result]
            job.tallies = [_tally(job.actor, arrival) for arrival in stored]
            self._check_goals(stored)
        except Exception as error:
            self._busy.discard(job.actor)
            job.answer.set_exception(error)
        else:
            job.work = None
            job.arrivals = []
            self._done.put(job)

    def _check_goals(self, arrivals: list[Arrival]) -> None:
        if self._audit and self._audit.wants_more:
            sound = [arrival.block for arrival in arrivals if not arrival.spoiled and not arrival.taken_back]
            with self._auditing:
                self.error = self.error or self._audit.disagreement(sound)


def _tally(actor: str, arrival: Arrival) -> Tally:
    steps = len(arrival.intervened)
    ends_episode = (np.arange(steps) == steps - 1) & (arrival.outcome is not None)
    tracked = Tracked()
    for name, values in arrival.tracked.items():
        tracked.add(name, values, ends_episode)
    spoiled = arrival.spoiled
    return Tally(
        actor=actor,
        first=arrival.first,
        steps=steps,
        sums=tracked.take() | {"actors/intervention_rate": (float(arrival.intervened.sum()), steps)},
        outcome=arrival.outcome,
        assisted=arrival.assisted,
        policy_id=arrival.policy_id,
        rewards=arrival.rewards,
        spoiled_steps=spoiled.steps if spoiled else 0,
        spoiled_by=spoiled.cause if spoiled else "",
    )
