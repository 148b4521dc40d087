"""Bringing actors up, at the start and after a death, and taking checkpoints of them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from distreplay.errors import ActorLost, RunError
from distreplay.loops.messages import LearnerState
from distreplay.rpc import ActorHandle
from distreplay.runtime.checks.needs import Needs
from distreplay.runtime.driver.actor_pool import Crew, Member
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.counters import Counters

POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class Supervisor:
    """An actor is located, created, and if it is a shard filled. Only then is it `ready`."""

    def __init__(self, needs: Needs, crew: Crew, keeper: Checkpointer, counters: Counters) -> None:
        self._needs, self._setup = needs, needs.setup
        self._crew, self._keeper, self._counters = crew, keeper, counters
        self._handles: list[
            ActorHandle | None
        ] = []  # of the shards, None for one that is away; empty until all are filled
        self._jobs: list[tuple[Future, Callable[[Future], None]]] = []
        self._placed: list[tuple[Member, ActorHandle]] = []  # and not yet created
        self._filling = False
        self._polled = 0.0
        self.stats: list[dict[str, Any] | None] = [None] * len(crew.shards)
        self.saving = False
        self.saves = 0
        self.save_error: OSError | None = None
        self.save_seconds: float | None = None

    @property
    def started(self) -> bool:
        """Whether training may go on: any actor that dies now has something to come back from."""
        return bool(self._handles) and self._keeper.covers_shards

    def step(self) -> None:
        for job in [job for job in self._jobs if job[0].done()]:
            self._jobs.remove(job)
            job[1](job[0])
        crew = self._crew
        placed, self._placed = self._placed, []
        for member, handle in placed:
            # Workers are given links to the shards and the labellers, which must be able to answer by then.
            its_turn = member.role in ("shard", "labeller", "evaluator") or bool(self._handles)
            its_turn &= member.role != "worker" or all(labeller.ready for labeller in crew.labellers)
            if member.handle is handle and its_turn:
                self._create(member)
            elif member.handle is handle:
                self._placed.append((member, handle))
        if not self._handles and not self._filling and all(shard.life.created for shard in crew.shards):
            self._filling, handles = True, [shard.handle for shard in crew.shards]
            self._jobs.append((self._keeper.fill_all(handles), lambda done: self._filled_all(done, handles)))
        if self._handles and not self._keeper.covers_shards:
            if self.save_error:
                raise RunError(f"The run cannot start without its first checkpoint: {self.save_error}")
            self.save()
        if time.monotonic() - self._polled >= POLL_SECONDS:
            self._polled = time.monotonic()
            for member in (*crew.shards, *crew.labellers):
                if member.ready and not member.calls:
                    member.send("stats" if member.role == "shard" else "locate")

    def on_answer(self, member: Member, method: str, answer: Any) -> None:
        learners = self._crew.learners
        if method == "locate" and member.place is None:
            member.place = answer
            self._placed.append((member, member.handle))
        elif method == "create":
            member.life.created = True
            self._on_created(member)
        elif method == "open_meeting":
            for learner in learners:
                learner.send("join", answer, learner.place and learner.place["ip"])
        elif method == "join":
            member.life.joined = True
            for learner in learners:
                learner.ready = all(other.life.joined for other in learners)
        elif method == "stats":
            self.stats[member.index] = answer
        elif method == "state":
            self._write(answer)

    def on_death(self, member: Member, error: ActorLost) -> None:
        crew, early = self._crew, member.role == "shard" and not self.started
        # Learners cannot go on without each other. Nor can shards be filled one by one before the first checkpoint.
        fallen = crew.learners if member.role == "learner" else crew.shards if early else [member]
        with_node = crew.went_with_node(fallen, error)
        if early and not with_node:
            raise RunError(f"{member.name.capitalize()} died while the run was starting: {error}")
        crew.count_death(member, error, with_node)
        if early:
            fallen = [*fallen, *(other for other in crew.members if other.life.linked)]
            self._handles, self._filling = [], False
        if any(other.life.saving for other in fallen):
            self.saving = False
        crew.restart(fallen)
        if member.role == "shard" and self._handles and self._handles[member.index]:
            self._relink(member, None)

    def save(self) -> None:
        """Begin a checkpoint, unless one is under way or an actor is about to come back."""
        learner = self._crew.learner
        if not self.saving and learner.ready and self._shards_settled():
            self.saving = learner.life.saving = True
            learner.send("state")

    def _on_created(self, member: Member) -> None:
        crew, handle = self._crew, member.handle
        if member.role == "shard":
            if self._handles:
                job = self._keeper.fill_one(member.index, handle)
                self._jobs.append((job, lambda done: self._filled_one(done, member, handle)))
        elif member.role == "learner" and len(crew.learners) > 1:
            if all(learner.life.created for learner in crew.learners):
                crew.learner.send("open_meeting", crew.learner.place and crew.learner.place["ip"])
        else:
            member.ready = True
            if member.role == "labeller":
                self._tell(crew.workers, "relink_labeller", member.index, handle)

    def _write(self, state: LearnerState) -> None:
        self._crew.learner.life.saving = False
        if not self._shards_settled():  # one was lost meanwhile
            self.saving = False
            return
        for shard in self._crew.shards:
            if not shard.ready:
                self._count_lost(shard, self._keeper.saved_steps(shard.index))
        start = time.monotonic()

        def written(done: Future) -> None:
            self.saving = False
            try:
                done.result()
            except ActorLost:
                self._keeper.saved_at = 0.0  # again as soon as the shard is back
                self._polled = 0.0
                return
            except OSError as error:
                self.save_error = error
                self._counters.failed_saves += 1
                log.error("A checkpoint was NOT saved: %s. The earlier ones are whole.", error)
                return
            self.saves, self.save_error, self.save_seconds = self.saves + 1, None, time.monotonic() - start

        self._jobs.append((self._keeper.save(state, self._counters, list(self._handles)), written))

    def _create(self, member: Member) -> None:
        setup, config = self._setup, self._setup.config
        if member.role == "shard":
            member.send("create", self._keeper.shard_plan(member.index, restarted=member.replaced))
        elif member.role == "labeller":
            member.send("create", setup.reward)
        elif member.role == "evaluator":
            settings = replace(config.eval, video=setup.sees_images if config.eval.video is None else config.eval.video)
            member.send("create", setup.factory, replace(setup.agent, prior=None), settings, setup.seed("evaluator"))
        elif member.role == "worker":
            life, self._counters.lives = self._counters.lives, self._counters.lives + 1
            parts = setup.factory, setup.agent, config.workers, setup.replay, self._handles
            labellers = [labeller.handle for labeller in self._crew.labellers]
            member.send("create", *parts, member.index, life, setup.seed("worker", life), setup.reward, labellers)
            member.life.linked = True
        else:
            handle = member.handle
            self._jobs.append((self._keeper.learner_state(), lambda done: self._create_learner(done, member, handle)))

    def _create_learner(self, done: Future, learner: Member, handle: ActorHandle) -> None:
        setup, config = self._setup, self._setup.config
        if learner.handle is handle and not self._handles:  # the shards have started again meanwhile
            self._placed.append((learner, handle))
        elif learner.handle is handle:
            state = done.result()
            self._counters.updates = state.updates if state else 0
            device, threads = self._crew.backend.learner_device, self._needs.learner_threads
            settings = replace(config.learner, device=device, threads=threads)
            parts = setup.agent, settings, setup.replay, self._handles, config.replay.max_staleness
            learner.send("create", *parts, setup.seed("learner"), state, learner.index)
            learner.life.linked = True

    def _filled_all(self, done: Future, handles: list[ActorHandle]) -> None:
        shards = self._crew.shards
        if shards[0].handle is not handles[0]:
            return
        try:
            done.result()
        except ActorLost as error:
            self.on_death(shards[0], error)
            return
        self._handles = list(handles)
        for shard in shards:
            shard.ready = True

    def _filled_one(self, done: Future, shard: Member, handle: ActorHandle) -> None:
        if shard.handle is not handle:
            return
        try:
            restored = done.result()
        except ActorLost as error:
            self.on_death(shard, error)
            return
        self._count_lost(shard, restored)
        shard.ready = True
        self._relink(shard, handle)

    def _count_lost(self, shard: Member, kept: int) -> None:
        if known := self.stats[shard.index]:
            self._counters.lost_steps += max(known["added"] - kept, 0)
        self.stats[shard.index] = None

    def _shards_settled(self) -> bool:
        """Each is ready, or has long had no place. It may never get one, and the rest must still be saved."""
        late = time.monotonic() - self._setup.config.runtime.node_seconds
        return all(
            shard.ready or (self.started and not shard.place and shard.born < late) for shard in self._crew.shards
        )

    def _relink(self, shard: Member, handle: ActorHandle | None) -> None:
        self._handles[shard.index] = handle
        self._tell([*self._crew.learners, *self._crew.workers], "relink", shard.index, handle)

    def _tell(self, users: list[Member], method: str, *args: Any) -> None:
        for member in users:
            if member.life.linked and not member.retired:
                member.send(method, *args)
