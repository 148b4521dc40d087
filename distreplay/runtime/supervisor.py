"""Bringing actors up, at the start and after a death, and taking checkpoints of them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from distreplay.calls import Link
from distreplay.errors import ActorLost, RunError
from distreplay.loops.messages import LearnerState
from distreplay.runtime.crew import Crew, Member
from distreplay.runtime.keeper import Keeper
from distreplay.runtime.ledger import Ledger
from distreplay.runtime.needs import Needs

POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class Supervisor:
    """An actor is located, created, and if it is a shard filled. Only then is it `ready`."""

    def __init__(self, needs: Needs, crew: Crew, keeper: Keeper, ledger: Ledger) -> None:
        self._needs, self._setup, self._crew, self._keeper, self._ledger = (
            needs,
            needs.setup,
            crew,
            keeper,
            ledger,
        )
        self._links: list[Link] = []  # of the shards, as the other actors know them; empty until all are filled
        self._jobs: list[tuple[Future, Callable[[Future], None]]] = []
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
        return bool(self._links) and self._keeper.covers_shards

    def step(self) -> None:
        for job in [job for job in self._jobs if job[0].done()]:
            self._jobs.remove(job)
            job[1](job[0])
        crew = self._crew
        for member in crew.members:
            # Workers are given links to the shards and the labellers, which must be able to answer by then.
            its_turn = member.role in ("shard", "labeller") or bool(self._links)
            its_turn &= member.role != "worker" or all(labeller.ready for labeller in crew.labellers)
            if member.place and "creating" not in member.notes and its_turn:
                member.notes["creating"] = True
                self._create(member)
        if not self._links and not self._filling and all("created" in shard.notes for shard in crew.shards):
            self._filling, links = True, [shard.link for shard in crew.shards]
            self._jobs.append((self._keeper.fill_all(links), lambda done: self._filled_all(done, links)))
        if self._links and not self._keeper.covers_shards:
            if self.save_error:
                raise RunError(f"The run cannot start without its first checkpoint: {self.save_error}")
            self.save()
        if time.monotonic() - self._polled >= POLL_SECONDS:
            self._polled = time.monotonic()
            for member in (*crew.shards, *crew.labellers):
                if member.ready and not member.calls:
                    member.send("stats" if member.role == "shard" else "locate")

    def on_answer(self, member: Member, method: str, answer: Any) -> None:
        if method == "locate" and member.place is None:
            member.place = answer
            self._crew.write_roster()
        elif method == "create" and member.role != "shard":
            member.ready = True
            if member.role == "labeller":
                self._relink(self._crew.workers, "relink_labeller", member)
        elif method == "create":
            member.notes["created"] = True
            if self._links:
                link = member.link
                job = self._keeper.fill_one(member.index, link)
                self._jobs.append((job, lambda done: self._filled_one(done, member, link)))
        elif method == "stats":
            self.stats[member.index] = answer
        elif method == "state":
            self._write(answer)

    def on_death(self, member: Member, error: ActorLost) -> None:
        if member.role == "shard" and not self.started:
            raise RunError(f"{member.name.capitalize()} died while the run was starting: {error}")
        if member.notes.get("state_asked"):
            self.saving = False
        self._crew.replace(member, error)

    def save(self) -> None:
        """Begin a checkpoint, unless one is under way or an actor that it needs is away."""
        learner = self._crew.learner
        if not self.saving and learner.ready and all(shard.ready for shard in self._crew.shards):
            self.saving, learner.notes["state_asked"] = True, True
            learner.send("state")

    def _write(self, state: LearnerState) -> None:
        self._crew.learner.notes["state_asked"] = False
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
                self._ledger.failed_saves += 1
                log.error("A checkpoint was NOT saved: %s. The earlier ones are whole.", error)
                return
            self.saves, self.save_error, self.save_seconds = self.saves + 1, None, time.monotonic() - start

        self._jobs.append((self._keeper.save(state, self._ledger, list(self._links)), written))

    def _create(self, member: Member) -> None:
        setup, config = self._setup, self._setup.config
        if member.role == "shard":
            member.send("create", self._keeper.shard_plan(member.index, restarted=bool(self._links)))
        elif member.role == "labeller":
            member.send("create", setup.reward)
        elif member.role == "evaluator":
            settings = replace(config.eval, video=setup.sees_images if config.eval.video is None else config.eval.video)
            member.send("create", setup.factory, replace(setup.agent, prior=None), settings, setup.seed("evaluator"))
        elif member.role == "worker":
            life, self._ledger.lives = self._ledger.lives, self._ledger.lives + 1
            parts = setup.factory, setup.agent, config.workers, setup.replay, self._links
            labellers = [labeller.link for labeller in self._crew.labellers]
            member.send("create", *parts, member.index, life, setup.seed("worker", life), setup.reward, labellers)
            member.notes["linked"] = True
        else:
            link = member.link
            self._jobs.append((self._keeper.learner_state(), lambda done: self._create_learner(done, link)))

    def _create_learner(self, done: Future, link: Link) -> None:
        setup, config, learner = self._setup, self._setup.config, self._crew.learner
        if learner.link is link:
            state = done.result()
            self._ledger.updates = state.updates if state else 0
            settings = replace(config.learner, threads=self._needs.learner_threads)
            parts = setup.agent, settings, setup.replay, self._links, config.replay.max_staleness
            learner.send("create", *parts, setup.seed("learner"), state)
            learner.notes["linked"] = True

    def _filled_all(self, done: Future, links: list[Link]) -> None:
        done.result()
        self._links = links
        for shard in self._crew.shards:
            shard.ready = True

    def _filled_one(self, done: Future, shard: Member, link: Link) -> None:
        if shard.link is not link:
            return
        try:
            restored = done.result()
        except ActorLost as error:
            self.on_death(shard, error)
            return
        if known := self.stats[shard.index]:
            self._ledger.lost_steps += max(known["added"] - restored, 0)
        self.stats[shard.index], self._links[shard.index], shard.ready = None, link, True
        self._relink([self._crew.learner, *self._crew.workers], "relink", shard)

    def _relink(self, users: list[Member], method: str, new: Member) -> None:
        for member in users:
            if "linked" in member.notes and not member.retired:
                member.send(method, new.index, new.link)
