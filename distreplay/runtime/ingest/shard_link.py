"""What ingest knows of one shard, and calls to it that never wait for long."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Concatenate, NamedTuple

from distreplay.core.errors import ActorLost
from distreplay.core.rpc import ActorHandle, P, Reply, T
from distreplay.replay.storage.shard import OutsideSteps, Shard

CALL_SECONDS = 10.0  # for an answer, after which the actor is told to try again
POLL_SECONDS = 0.03


class Ping(NamedTuple):
    """A question for a shard's largest priorities, whose answer also shows that the shard is there."""

    reply: Reply[dict[str, float]]
    sent: float


class ShardLink:
    """One life of a shard. With no `handle` it is away, and `ends` are those of the log that it will come back from."""

    def __init__(
        self, handle: ActorHandle[Shard] | None = None, life: int = 0, ends: Mapping[str, int] | None = None
    ) -> None:
        self._handle = handle
        self._life = life
        self.ends = None if ends is None else dict(ends)  # where each actor's steps end there; None: not known yet
        self.in_doubt: set[str] = set()  # the actors of which it may have more than that
        self.maxima: dict[str, float] = {}  # its largest priorities, as it last gave them
        self.closed = False  # once true, nobody waits for it
        self._greeting = handle.call(Shard.open_to_ingest, life) if handle else None
        self._ping: Ping | None = None
        self._lock = threading.Lock()

    def take_greeting(self) -> list[int]:
        """Take the shard's first answer, if that has come. Returns the episodes that it has set aside, once."""
        with self._lock:
            greeting = self._greeting
            if greeting is None or not greeting.wait(0):
                return []
            self._greeting = None
        with contextlib.suppress(ActorLost):
            return self._note(greeting.result())
        return []

    def resolve(self, actor: str) -> None:
        """Ask the shard where an actor's steps end. It answers in order, so a push that was only slow counts."""
        self._note(self.call(Shard.open_to_ingest, self._life))
        self.in_doubt.discard(actor)

    def note_end(self, actor: str, end: int) -> None:
        self._note(OutsideSteps({actor: end}, []))

    def ping(self) -> Ping | None:
        """A question that is still open is not asked again, so a silent shard is waited for only once."""
        with self._lock:
            if self._handle and (self._ping is None or self._ping.reply.wait(0)):
                self._ping = Ping(self._handle.call(Shard.max_priorities), time.monotonic())
            return self._ping

    def answers(self, ping: Ping | None, patience: float) -> bool:
        """Whether the answer comes within `patience` seconds of the question."""
        if ping is None or not ping.reply.wait(max(ping.sent + patience - time.monotonic(), 0)):
            return False
        try:
            self.maxima = ping.reply.result()
        except ActorLost:
            return False
        return True

    def call(self, method: Callable[Concatenate[Shard, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the answer, or raise `ActorLost`. The call may then have run, or may still run."""
        if self._handle is None:
            raise ActorLost("A shard is being replaced.")
        reply = self._handle.call(method, *args, **kwargs)
        deadline = time.monotonic() + CALL_SECONDS
        while not reply.wait(POLL_SECONDS):
            if self.closed or time.monotonic() > deadline:
                raise ActorLost("A shard does not answer.")
        return reply.result()

    def await_journal(self, hurry: Callable[[], None]) -> None:
        """Wait until the journal has all that the shard holds now."""
        if self._handle is None:  # what is known of it is from the journal
            return
        deadline = time.monotonic() + CALL_SECONDS
        receipt = self.call(Shard.receipt)
        head = receipt.head
        while receipt.durable < head:
            if self.closed or time.monotonic() > deadline:
                raise ActorLost(f"The journal has not written the steps: {receipt.problem or 'its store is slow'}.")
            hurry()
            time.sleep(POLL_SECONDS)
            receipt = self.call(Shard.receipt)

    def _note(self, held: OutsideSteps) -> list[int]:
        with self._lock:
            ends = self.ends or {}
            for actor, end in held.ends.items():
                ends[actor] = max(end, ends.get(actor, 0))
            self.ends = ends
        return held.aside
