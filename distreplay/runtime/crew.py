"""A run's actors: the calls that each has outstanding, and their replacement when they die or hang."""

from __future__ import annotations

import contextlib
import json
import logging
import queue
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distreplay.calls import Link, Reply
from distreplay.errors import ActorLost, RunError
from distreplay.runtime.backends import Backend
from distreplay.runtime.ledger import Ledger

STEADY_SECONDS = 300.0  # an actor that lived this long did not die "again"
START_SECONDS = 30.0  # more than the hang limit, for building envs and networks

log = logging.getLogger(__name__)


@dataclass
class Call:
    method: str
    reply: Reply | None
    amount: int = 0  # the steps or updates that it was granted
    error: Exception | None = None  # of a call that ran in this process

    def result(self) -> Any:
        if self.reply is None:
            assert self.error
            raise self.error
        return self.reply.result()


class Member:
    """One place in the run, which successive actors fill."""

    def __init__(self, role: str, index: int | None, backend: Backend, wake: queue.SimpleQueue) -> None:
        self.role, self.index = role, index or 0
        self.name = role if index is None else f"{role} {index}"
        self._backend, self._wake = backend, wake
        self.deaths = 0  # in quick succession
        self.retired = False
        self.start()

    def start(self) -> None:
        self.link: Link = self._backend.spawn(self.role)
        self.calls: deque[Call] = deque()
        self.place: dict[str, Any] | None = None
        self.ready = False
        self.notes: dict[str, Any] = {}  # the coordinator's, about this actor alone
        self.born = self.heard = time.monotonic()
        self.send("locate")

    def send(self, method: str, *args: Any, amount: int = 0) -> None:
        if not self.calls:
            self.heard = time.monotonic()
        try:
            reply = self.link.call(method, *args)
        except Exception as error:
            self.calls.append(Call(method, None, amount, error))
            return
        self.calls.append(Call(method, reply, amount))
        wake = self._wake
        reply.then(lambda: wake.put(None))

    def answered(self) -> Iterator[Call]:
        for _ in range(len(self.calls)):
            if not self.calls or (self.calls[0].reply is not None and not self.calls[0].reply.wait(0)):
                return
            self.heard = time.monotonic()
            yield self.calls.popleft()

    def outstanding(self, method: str) -> list[Call]:
        return [call for call in self.calls if call.method == method]

    def retire(self) -> None:
        self.retired, self.ready = True, False
        self.calls.clear()


class Crew:
    def __init__(
        self,
        backend: Backend,
        ledger: Ledger,
        counts: Mapping[str, int],
        max_restarts: int,
        hang_seconds: float,
        roster: Path,
    ) -> None:
        self._ledger, self._max_restarts, self._hang_seconds = ledger, max_restarts, hang_seconds
        self._remote, self._roster = backend.remote, roster
        self.wake: queue.SimpleQueue = queue.SimpleQueue()
        self.learner = Member("learner", None, backend, self.wake)
        self.shards = [Member("shard", i, backend, self.wake) for i in range(counts["shard"])]
        self.labellers = [Member("labeller", i, backend, self.wake) for i in range(counts["labeller"])]
        self.workers = [Member("worker", i, backend, self.wake) for i in range(counts["worker"])]
        self.evaluator = Member("evaluator", None, backend, self.wake)
        self.members = [*self.shards, *self.labellers, self.learner, *self.workers, self.evaluator]

    def sleep(self, seconds: float) -> None:
        """Until an answer comes."""
        start = time.monotonic()
        with contextlib.suppress(queue.Empty):
            self.wake.get(timeout=seconds if self._remote else 0)
            while True:
                self.wake.get_nowait()
        if (overslept := time.monotonic() - start - seconds) > 1:  # the machine was suspended, not the actors
            for member in self.members:
                member.heard += overslept

    def check_hang(self, member: Member) -> None:
        """Shards run the env's goal functions, so they can hang too. The learner waits for them, so it has longest."""
        if not self._remote or not member.place or not member.calls:
            return
        slow_start = self._hang_seconds + START_SECONDS
        usual = self._hang_seconds if member.ready else slow_start
        limit = {"shard": slow_start, "learner": 3 * slow_start}.get(member.role, usual)
        if time.monotonic() - member.heard > limit:
            raise ActorLost(f"It hung: no answer for {limit:g} s. If it is only slow, raise workers.hang_seconds.")

    def require_placed(self, members: list[Member]) -> None:
        for member in members:
            if not member.place and time.monotonic() - member.born > self._hang_seconds + START_SECONDS:
                raise RunError(f"The last checkpoint was not saved: Ray found no place for a new {member.name}.")

    def replace(self, member: Member, error: ActorLost) -> None:
        lived = time.monotonic() - member.born
        member.deaths = 1 if lived > STEADY_SECONDS + self._hang_seconds else member.deaths + 1
        member.link.close()
        if member.deaths > self._max_restarts:
            raise RunError(
                f"{member.name.capitalize()} died {member.deaths} times in a row, and run.max_restarts is "
                f"{self._max_restarts}. The last time: {error}"
            )
        log.warning("%s was lost, and is being restarted. %s", member.name.capitalize(), error)
        self._ledger.restarts[member.role] = self._ledger.restarts.get(member.role, 0) + 1
        member.start()

    def write_roster(self) -> None:
        """Where each actor runs, for `top` and profilers."""
        with contextlib.suppress(OSError):
            scratch = self._roster.with_suffix(".part")
            scratch.write_text(json.dumps({m.name: m.place for m in self.members if m.place}, indent=1))
            scratch.replace(self._roster)

    def close(self) -> None:
        """Give envs a moment to close, then end every actor."""
        idle = [m for m in (*self.workers, self.evaluator) if self._remote and m.ready and not m.calls]
        deadline = time.monotonic() + 2
        for reply in [member.link.call("close") for member in idle]:
            reply.wait(max(deadline - time.monotonic(), 0))
        for member in self.members:
            with contextlib.suppress(Exception):  # an env that fails to close must not hide how the run ended
                member.link.close()
        self._roster.unlink(missing_ok=True)
