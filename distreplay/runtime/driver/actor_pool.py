"""A run's actors with their handles and unanswered calls. It brings their answers and losses to the driver's loop."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Generic

from distreplay.core.errors import ActorLost, NodeLost, RunError
from distreplay.core.rpc import Answered, P, Reply, T
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.backends import Backend
from distreplay.runtime.driver.actor_state import Actor, ActorState
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.shared_weights import SharedWeights
from distreplay.runtime.driver.supervisor import Supervisor
from distreplay.runtime.host import Hosted, HostHandle, Place
from distreplay.runtime.needs import Needs
from distreplay.runtime.roles import EvaluatorRole, IngestRole, LearnerRole, Role, WorkerRole

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Call:
    reply: Reply[Any]
    on_answer: Callable[[Any], None] | None


def _raise(error: Exception) -> None:
    raise error


class ManagedActor(Actor, Generic[Hosted]):
    handle: HostHandle[Hosted]

    def __init__(self, role: Role, index: int, alone: bool, pool: ActorPool) -> None:
        super().__init__(role, index, alone)
        self._pool = pool
        self.place: Place = {}
        self.calls: deque[Call] = deque()

    def send(
        self,
        on_answer: Callable[[T], None] | None,
        method: Callable[Concatenate[Hosted, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Call:
        """Call a method. `on_answer` runs in the driver's loop, unless the actor is dropped first."""
        return self.expect(on_answer, lambda: self.handle.call(method, *args, **kwargs))

    def expect(self, on_answer: Callable[[T], None] | None, request: Callable[[], Reply[T]]) -> Call:
        """Make any request through the handle, and pass its answer to `on_answer` as `send` does."""
        self._pool.supervisor.asked(self, time.monotonic())
        try:
            call = Call(request(), on_answer)
        except Exception as error:  # in one process a call raises at once, but its error is handled in its turn
            call = Call(Answered(error), _raise)
        self.calls.append(call)
        call.reply.then(lambda: self._pool.wake.put(self))
        return call

    def receive(self) -> None:
        """Handle the answers that have come, in order. Raises what a call raised, or `ActorLost`."""
        for _ in range(len(self.calls)):
            if not self.calls or not self.calls[0].reply.wait(0):
                return
            call = self.calls.popleft()
            self._pool.supervisor.answered(self, time.monotonic())
            try:
                answer = call.reply.result()
                if call.on_answer:
                    call.on_answer(answer)
            except Exception:
                self._pool.wake.put(self)  # for the answers behind this one
                raise


class ActorPool:
    def __init__(self, needs: Needs, backend: Backend, counters: Counters, roster: os.PathLike[str]) -> None:
        self.backend, self._config, self._counters, self._roster = backend, needs.setup.config, counters, roster
        self.wake: queue.SimpleQueue[ManagedActor | None] = queue.SimpleQueue()

        def positions(role: Role) -> list[ManagedActor]:
            alone = needs.counts[role] == 1 and role in (Role.LEARNER, Role.EVALUATOR, Role.INGEST)
            return [ManagedActor(role, index, alone, self) for index in range(needs.counts[role])]

        self.learners: list[ManagedActor[LearnerRole]] = positions(Role.LEARNER)
        self.shards: list[ManagedActor[Shard]] = positions(Role.SHARD)
        self.labellers: list[ManagedActor] = positions(Role.LABELLER)
        self.evaluators: list[ManagedActor[EvaluatorRole]] = positions(Role.EVALUATOR)
        self.ingests: list[ManagedActor[IngestRole]] = positions(Role.INGEST)
        self.workers: list[ManagedActor[WorkerRole]] = positions(Role.WORKER)
        self.actors: list[ManagedActor] = [*self.learners, *self.shards, *self.labellers, *self.evaluators]
        self.actors += [*self.ingests, *self.workers]
        self.learner = self.learners[0]
        guests: list[ManagedActor] = [*self.shards[: self._config.stores_on_learners]]
        guests += self.workers[: self._config.workers_on_learners]
        for guest in guests:
            guest.move_in(self.learners[guest.index % len(self.learners)])
        if self._config.takes_turns:
            self.evaluators[0].move_in(self.workers[0].owner)
        self.supervisor = Supervisor(self._config, self.actors, backend.on_cluster)
        self.frozen = SharedWeights(backend.put)
        self.stats: list[dict[str, Any] | None] = [None] * len(self.shards)  # the latest from each shard
        self._avoided, self._written = backend.nodes.away, dict[str, Place]()

    def listen(self, seconds: float) -> list[ManagedActor]:
        """Wait until an answer comes, and return the actors that have any."""
        found = []
        with contextlib.suppress(queue.Empty):
            found.append(self.wake.get(timeout=seconds if self.backend.remote else 0))
            while True:
                found.append(self.wake.get_nowait())
        return [actor for actor in dict.fromkeys(found) if actor]

    def poll(self) -> None:
        """Ping the idle actors that others depend on, to find out whether they have died or hung."""
        for actor in (*self.shards, *self.labellers, *self.learners):
            if actor.role is Role.SHARD and actor.running and not actor.calls:
                actor.send(partial(self.stats.__setitem__, actor.index), Shard.stats)
            elif actor.callable and not actor.calls and time.monotonic() - actor.heard > 1:
                actor.expect(None, actor.handle.locate)

    def unreachable(self, now: float) -> Iterator[tuple[ManagedActor, ActorLost]]:
        """Yield the actors that have hung, or whose node is lost."""
        nodes, seconds = self.backend.nodes, self._config.runtime.node_seconds
        nodes.look_again()
        lost = nodes.lost({actor.node for actor in self.actors if actor.node and actor.silence(now) > seconds})
        hung = dict(self.supervisor.hung(now))
        for actor in self.actors:
            if actor.node is None or actor.state is ActorState.FAILED:
                continue
            if actor.node in lost or actor.node in nodes.away:
                yield actor, NodeLost(f"Its node, {actor.place['ip']}, is dead or cannot be reached.")
            elif actor in hung:
                yield actor, self._hang(actor, hung[actor])
        if self._avoided != nodes.away:  # those that wait for a place may have been sent there, or be barred from it
            self._avoided = nodes.away
            self.supervisor.respawn([actor for actor in self.actors if actor.state is ActorState.PLACING], now)

    def _hang(self, actor: ManagedActor, seconds: float) -> ActorLost:
        if starting := self.supervisor.awaited_start(actor):
            cause = f"It hung: the envs of {starting.name} did not start within {seconds:.0f} s."
            return ActorLost(f"{cause} If they are only slow, raise workers.start_seconds.")
        return ActorLost(f"It hung: no answer for {seconds:.0f} s. If it is only slow, raise workers.hang_seconds.")

    def replace(self, actor: ManagedActor, error: ActorLost, excused: bool = False) -> None:
        """Report a loss. It counts toward `run.max_restarts`, unless it is `excused` or its node was lost."""
        actor = actor.owner
        nodes, fallen = self.backend.nodes, self.supervisor.falls_with(actor)
        here = {other.node for other in fallen if other.node}
        lost = nodes.lost(here | {node for node in actor.deaths if node})
        on_its_way = any(other.node is None and nodes.any_died_since(other.born) for other in fallen)
        excused |= isinstance(error, NodeLost) or bool(here & lost) or on_its_way
        if (
            isinstance(error, NodeLost)
            and self._config.env.exclusive
            and (self.workers or self.evaluators)[0] in fallen
        ):
            self.supervisor.give_up(fallen)
            raise RunError(
                f"{actor.name.capitalize()} was lost. {error} Its exclusive env may live on there, so no other is "
                "built. Resume the run once it is gone."
            )
        self.supervisor.lost(actor, time.monotonic(), str(error), excused, lost)
        log.warning("%s was lost, and is being restarted. %s", actor.name.capitalize(), error)
        self._counters.restarts[actor.role.value] = self._counters.restarts.get(actor.role, 0) + 1

    def write_roster(self) -> None:
        """Write where each actor runs, for `top` and profilers."""
        if (places := {actor.name: actor.place for actor in self.actors if actor.place}) != self._written:
            with contextlib.suppress(OSError):
                roster = Path(self._roster)
                scratch = roster.with_suffix(".part")
                scratch.write_text(json.dumps(places, indent=1))
                scratch.replace(roster)
            self._written = places

    def close(self) -> None:
        """Give envs and the server a moment to close, then end every actor."""
        deadline = time.monotonic() + 2
        calls = [worker.send(None, WorkerRole.close) for worker in self.workers if self._can_close(worker)]
        calls += [other.send(None, EvaluatorRole.close) for other in self.evaluators if self._can_close(other)]
        calls += [ingest.send(None, IngestRole.close) for ingest in self.ingests if self._can_close(ingest)]
        for call in calls:
            call.reply.wait(max(deadline - time.monotonic(), 0))
        for actor in self.actors:
            if hasattr(actor, "handle"):
                actor.handle.close()
        with contextlib.suppress(OSError):
            Path(self._roster).unlink()

    @staticmethod
    def _can_close(actor: ManagedActor) -> bool:
        return actor.state in (ActorState.READY, ActorState.FAILED) and actor.node is not None
