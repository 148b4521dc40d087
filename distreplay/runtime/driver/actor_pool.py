"""A run's actors: the calls that each has outstanding, and their replacement when they die or hang."""

from __future__ import annotations

import contextlib
import json
import logging
import queue
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distreplay.errors import ActorLost, NodeLost, RunError
from distreplay.rpc import ActorHandle, Reply
from distreplay.runtime.backends import Backend
from distreplay.runtime.checks.needs import Needs
from distreplay.runtime.driver.counters import Counters

STEADY_SECONDS = 300.0  # an actor that lived this long did not die "again"
START_SECONDS = 30.0  # more than the hang limit, for building envs and networks
SWEEP_SECONDS = 1.0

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


@dataclass
class Life:
    """What the driver knows of one actor. Its replacement starts afresh."""

    created: bool = False
    linked: bool = False  # it has been given the shards' links, and must hear of new ones
    joined: bool = False  # a learner, to the others
    greeted: bool = False  # a learner has been asked for its device and first weights
    published: bool = False  # and has given them
    saving: bool = False  # a learner has been asked for its state
    given: Any = None  # the last weights that a worker got, or the evaluator's entry
    unsent: int = 0  # steps that a worker has taken and not pushed
    unlabelled: bool = False  # it is waiting for learned rewards
    drained: bool = False  # it has pushed its last


class Member:
    """One place in the run, which successive actors fill."""

    def __init__(self, role: str, index: int | None, crew: Crew) -> None:
        self.role, self.index = role, index or 0
        self.name = role if index is None else f"{role} {index}"
        self._crew = crew
        self.calls: deque[Call] = deque()
        self.deaths: list[str] = []  # the node of each that came in quick succession
        self.replaced = self.retired = self.asked_for = False
        self._forget()

    def start(self) -> None:
        self._forget()
        self.handle: ActorHandle = self._crew.backend.spawn(self.role, self.replaced)
        self.asked_for = True
        self.send("locate")

    @property
    def node(self) -> str:
        return self.place.get("node", "") if self.place else ""

    def send(self, method: str, *args: Any, amount: int = 0) -> None:
        if not self.calls:
            self.heard = time.monotonic()
        self._crew.granted[self.role] += amount
        try:
            reply = self.handle.call(method, *args)
        except Exception as error:
            self.calls.append(Call(method, None, amount, error))
            self._crew.wake.put(self)
            return
        self.calls.append(Call(method, reply, amount))
        reply.then(lambda: self._crew.wake.put(self))

    def answered(self) -> Iterator[Call]:
        for _ in range(len(self.calls)):
            if not self.calls or (self.calls[0].reply is not None and not self.calls[0].reply.wait(0)):
                return
            self.heard = time.monotonic()
            self._crew.granted[self.role] -= self.calls[0].amount
            yield self.calls.popleft()

    def outstanding(self, method: str) -> list[Call]:
        return [call for call in self.calls if call.method == method]

    def retire(self) -> None:
        self.retired, self.ready = True, False
        self._drop_calls()

    def _forget(self) -> None:
        self._drop_calls()
        self.place: dict[str, Any] | None = None
        self.ready = False
        self.life = Life()
        self.born = self.heard = time.monotonic()

    def _drop_calls(self) -> None:
        self._crew.granted[self.role] -= sum(call.amount for call in self.calls)
        self.calls.clear()


class Crew:
    """Nothing here looks at every member more than once a second, so that the cost of an answer stays the same."""

    def __init__(self, needs: Needs, backend: Backend, counters: Counters, roster: Path) -> None:
        self.backend, self._counters, self._roster = backend, counters, roster
        self._config, self._counts = needs.setup.config, needs.counts
        self.wake: queue.SimpleQueue[Member | None] = queue.SimpleQueue()
        self.granted: Counter[str] = Counter()  # by role: the amounts of the calls that are outstanding
        self.members: list[Member] = []
        self.learners, self.shards, self.labellers = map(self._hire, ("learner", "shard", "labeller"))
        self.learner, (self.evaluator,) = self.learners[0], self._hire("evaluator")
        others, self.workers = self.members[len(self.learners) :], self._hire("worker")
        # On a cluster each turn waits until those before have places, or it could take the only ones that suit them.
        self._turns = deque([self.learners, others] if needs.needs_gpu else [[*self.learners, *others]])
        self._turns.append(self.workers)
        self._take_turns()
        self._swept, self._avoided = time.monotonic(), backend.nodes.away
        self._written: dict[str, Any] = {}

    def listen(self, seconds: float) -> list[Member]:
        """Wait until an answer comes. Returns the members that have any."""
        start, found = time.monotonic(), []
        with contextlib.suppress(queue.Empty):
            found.append(self.wake.get(timeout=seconds if self.backend.remote else 0))
            while True:
                found.append(self.wake.get_nowait())
        if (overslept := time.monotonic() - start - seconds) > 1:  # the machine was suspended, not the actors
            for member in self.members:
                member.heard += overslept
        return [member for member in dict.fromkeys(found) if member]

    def sweep(self) -> Iterator[tuple[Member, ActorLost]]:
        """The rounds that are made once a second. Yields the members that have hung or cannot be reached."""
        now, nodes = time.monotonic(), self.backend.nodes
        if now - self._swept < SWEEP_SECONDS:
            return
        self._swept = now
        self._take_turns()
        self.write_roster()
        if not self.backend.remote:
            return
        nodes.look_again()
        silent = {m: now - m.heard for m in self.members if m.place and m.calls}
        lost = nodes.lost({m.node for m, seconds in silent.items() if seconds > self._config.runtime.node_seconds})
        for member in self.members:
            if member.retired or not member.place:
                continue
            if member.node in lost or member.node in nodes.away:
                yield member, NodeLost(f"Its node, {member.place['ip']}, is dead or cannot be reached.")
            elif silent.get(member, 0) > (limit := self._patience(member)):
                advice = "If it is only slow, raise workers.hang_seconds."
                yield member, ActorLost(f"It hung: no answer for {limit:g} s. {advice}")
        if self._avoided != nodes.away:  # those that wait for a place may have been sent there, or be barred from it
            self._avoided = nodes.away
            self.restart([member for member in self.members if not member.place and member.calls])

    def require_placed(self, members: list[Member]) -> None:
        for member in members:
            if not member.place and time.monotonic() - member.born > self._config.workers.hang_seconds + START_SECONDS:
                raise RunError(f"The last checkpoint was not saved: Ray found no place for a new {member.name}.")

    def went_with_node(self, members: list[Member], error: ActorLost) -> bool:
        nodes = self.backend.nodes
        if isinstance(error, NodeLost) or nodes.lost({member.node for member in members if member.node}):
            return True
        return any(not member.place and nodes.any_died_since(member.born) for member in members)  # on its way there

    def count_death(self, member: Member, error: ActorLost, with_node: bool) -> None:
        """Raises when the member has died too often. Deaths that a lost node explains do not count."""
        limit = self._config.run.max_restarts
        if time.monotonic() - member.born > STEADY_SECONDS + self._config.workers.hang_seconds:
            member.deaths = []
        if not with_node:  # a node that is shutting down ends its actors first, so earlier deaths are judged again
            lost = self.backend.nodes.lost(set(filter(None, member.deaths)))
            member.deaths = [node for node in member.deaths if node not in lost] + [member.node]
        if len(member.deaths) > limit:
            raise RunError(
                f"{member.name.capitalize()} died {len(member.deaths)} times in a row, and run.max_restarts is "
                f"{limit}. The last time: {error}"
            )
        log.warning("%s was lost, and is being restarted. %s", member.name.capitalize(), error)
        self._counters.restarts[member.role] = self._counters.restarts.get(member.role, 0) + 1

    def restart(self, members: list[Member]) -> None:
        for member in members:
            self._counters.lose_unsent(member.life.unsent)
            member.handle.close()
            member.replaced |= member.place is not None
            member.start()

    def write_roster(self) -> None:
        """Where each actor runs, for `top` and profilers."""
        if (places := {m.name: m.place for m in self.members if m.place}) != self._written:
            with contextlib.suppress(OSError):
                scratch = self._roster.with_suffix(".part")
                scratch.write_text(json.dumps(places, indent=1))
                scratch.replace(self._roster)
            self._written = places

    def close(self) -> None:
        """Give envs a moment to close, then end every actor."""
        idle = [m for m in (*self.workers, self.evaluator) if self.backend.remote and m.ready and not m.calls]
        deadline = time.monotonic() + 2
        for reply in [member.handle.call("close") for member in idle]:
            reply.wait(max(deadline - time.monotonic(), 0))
        for member in self.members:
            with contextlib.suppress(Exception):  # an env that fails to close must not hide how the run ended
                if member.asked_for:
                    member.handle.close()
        self._roster.unlink(missing_ok=True)

    def _take_turns(self) -> None:
        while self._turns and not (self.backend.on_cluster and any(m.asked_for and not m.place for m in self.members)):
            for member in self._turns.popleft():
                member.start()

    def _hire(self, role: str) -> list[Member]:
        count = self._counts[role]
        alone = count == 1 and role in ("learner", "evaluator")
        hired = [Member(role, None if alone else index, self) for index in range(count)]
        self.members += hired
        return hired

    def _patience(self, member: Member) -> float:
        """Shards run the env's goal functions, so they can hang too. The learner waits for them, so it has longest."""
        usual = self._config.workers.hang_seconds
        slow = usual + START_SECONDS
        return {"shard": slow, "learner": 3 * slow}.get(member.role, usual if member.ready else slow)
