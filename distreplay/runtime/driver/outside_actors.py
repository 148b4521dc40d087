"""The driver's side of ingest: it keeps the ingest actor informed, and counts and scores what that has stored."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distreplay.checkpoint.folder import RunFolder
from distreplay.checks.preflight import Setup
from distreplay.collecting.messages import RolloutResult
from distreplay.core.errors import ActorLost
from distreplay.core.rpc import Reply
from distreplay.core.scorer import OUTCOME
from distreplay.core.snapshot import Snapshot, Weights
from distreplay.core.tracked import Sums
from distreplay.replay.outside_ids import outside_steps
from distreplay.runtime import roles
from distreplay.runtime.driver.actor_pool import ActorPool, ManagedActor
from distreplay.runtime.driver.actor_scores import KEPT_POLICIES, ActorScores
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.training import Training
from distreplay.runtime.ingest.exchange import Orders, Report, Tally
from distreplay.runtime.ingest.site import Site
from distreplay.runtime.roles import IngestRole

WAIT_SECONDS = 0.05  # that ingest waits for a message before it reports; in one process, only if the run is at rest
HANG_SHARE = 1 / 8  # of workers.hang_seconds, for which a silent shard may keep an actor's message in doubt
_LOST = "lost"

log = logging.getLogger(__name__)


class _Served:
    """The served policy, as far as scores need it. It outlasts the ingest actor."""

    def __init__(self) -> None:
        self.actors = 0
        self.held: int | None = None  # the number of the hold that is asked for
        self.newest: deque[tuple[int, Weights]] = deque(maxlen=KEPT_POLICIES)
        self._holds = 0

    def hold(self) -> None:
        self._holds += 1
        self.held = self._holds

    def release(self) -> None:
        self.held = None

    def kept(self) -> dict[int, Weights]:
        return dict(self.newest)


class OutsideActors:
    def __init__(
        self,
        setup: Setup,
        *,
        site: Site,
        folder: RunFolder,
        pool: ActorPool,
        checkpointer: Checkpointer,
        counters: Counters,
        evals: EvalQueue,
        say: Callable[[str], None],
    ) -> None:
        assert checkpointer.journal
        self._setup = setup
        self._config = setup.config
        self._site = site
        self._folder = folder
        self._pool = pool
        self._ingest = pool.ingests[0]
        self._journal = checkpointer.journal
        self._counters = counters
        self._evals = evals
        self._say = say
        last = checkpointer.restorer.last
        self._counted = outside_steps(last.replay.stores) if last else {}  # where each actor's counted steps end
        self._served = _Served()
        self._lives = 0
        self._url: str | None = None
        self._warming_up: str | None = None
        self._steps = 0  # since this start
        self._refused = 0
        self._warned = False
        # Of the present ingest actor:
        self._told: dict[int, object] = {}  # of each shard: its handle, or that it is lost
        self._given: Snapshot | None = None
        self._awaited_shards: list[int] = []
        self._settled = True

    def create(self) -> Reply[None]:
        """Have the ingest actor's process build it. A replacement takes the same port."""
        self._told = {}
        self._given = None
        self._awaited_shards = []
        self._settled = True
        site = replace(self._site, folder=str(self._folder.path), life=self._lives)
        self._lives += 1
        here: dict[str, Any] = {} if self._pool.backend.remote else {"hurry_journal": self._journal.hurry}
        setup = replace(self._setup, first_weights=None)
        return self._ingest.handle.create(roles.Ingest, setup, site=site, warming_up=self._warming_up, **here)

    def start(self) -> None:
        self._ingest.send(self._listening, IngestRole.url)

    @property
    def settled(self) -> bool:
        """Whether ingest takes no steps, and all that it took are counted."""
        return self._settled or not self._ingest.running

    def step(self, training: Training, taking: bool) -> None:
        """Ask ingest for its next report. While `taking` is false, actors are told to keep their steps."""
        if not self._ingest.running or self._ingest.calls:
            return
        if self._journal.started:
            self._tell_of_shards()
        taking = taking and self._journal.started
        at_rest = self._config.outside_only and taking and training.scheduler.updates_allowed() <= 0
        orders = Orders(
            taking=taking,
            env_steps=self._counters.env_steps,
            snapshot=None if training.snapshot is self._given else training.snapshot,
            hold=self._served.held,
            folder=str(self._folder.path),
            wait=WAIT_SECONDS if at_rest or self._pool.backend.remote else 0.0,
        )
        self._given = training.snapshot
        self._settled = self._settled and not taking
        self._ingest.send(partial(self._reported, training, orders), IngestRole.exchange, orders)

    def overdue_shards(self, now: float) -> Iterator[tuple[ManagedActor, ActorLost]]:
        """Yield the silent shards to give up, since only that settles whether they have an actor's last message."""
        limit = HANG_SHARE * self._config.workers.hang_seconds
        for index in self._awaited_shards:
            shard = self._pool.shards[index]
            if self._pool.supervisor.can_do_without(shard) and shard.silence(now) > limit:
                cause = f"It held up an outside actor's steps, and gave no answer for {shard.silence(now):.0f} s."
                yield shard, ActorLost(f"{cause} If it is only slow, raise workers.hang_seconds.")

    def curves(self) -> dict[str, float]:
        return {"actors/steps": self._steps, "actors/refused": self._refused}

    def _listening(self, url: str) -> None:
        if url != self._url:
            self._say(f"Outside actors connect to {url}, with the token in {self._site.token.place}.")
        self._url = url
        self._site = replace(self._site, port=int(url.rpartition(":")[2]))

    def _tell_of_shards(self) -> None:
        for shard in self._pool.shards:
            told = self._told.get(shard.index)
            if shard.running and told is not shard.handle:
                self._ingest.send(None, IngestRole.set_shard, shard.index, shard.handle)
                self._told[shard.index] = shard.handle
            elif not shard.running and told is not _LOST and (entry := self._journal.final_entry(shard.index)):
                self._ingest.send(None, IngestRole.lose_shard, shard.index, entry["outside"])
                self._told[shard.index] = _LOST

    def _reported(self, training: Training, orders: Orders, report: Report) -> None:
        for record in report.logged:
            logging.getLogger(record.name).handle(record)
        self._settled = report.idle and not orders.taking
        self._awaited_shards = report.awaited_shards
        self._warming_up = report.warming_up
        self._refused += report.refused
        self._served.actors = report.actors
        self._served.newest += [(name, self._pool.frozen.whole(weights)) for name, weights in report.served]
        tallies = self._without_repeats(report.tallies)
        if not tallies and self._evals.actor_scores:
            self._evals.actor_scores.let_go_if_over()
        if not tallies and not report.error:
            return
        _warn_of_spoiled(tallies)
        if self._config.outside_only:
            self._score(tallies, report.asked_without_name)
        result = _as_result(tallies)
        result.error = report.error
        self._steps += result.steps
        training.received(result)

    def _without_repeats(self, tallies: list[Tally]) -> list[Tally]:
        new = []
        for tally in tallies:
            if tally.first >= self._counted.get(tally.actor, 0):
                self._counted[tally.actor] = tally.first + tally.steps
                new.append(tally)
        return new

    def _score(self, tallies: list[Tally], asked_without_name: bool) -> None:
        evals = self._evals
        step = self._counters.env_steps
        if evals.actor_scores is None:
            evals.actor_scores = ActorScores(self._config, self._served, step)
        for tally in tallies:
            for scored in evals.actor_scores.note(step, tally.steps, tally.outcome, tally.policy_id, tally.assisted):
                evals.add_score(scored.step, scored.score, later=scored.later)
            step += tally.steps
            if tally.outcome and tally.policy_id is None and asked_without_name and not self._warned:
                self._warned = True
                log.warning(
                    "An outside actor does not say which policy played its episodes. They are trained on, but give no "
                    "score and no best policy. Upgrade distreplay on that machine."
                )


def _warn_of_spoiled(tallies: list[Tally]) -> None:
    spoiled = [tally for tally in tallies if tally.spoiled_steps]
    for actor in dict.fromkeys(tally.actor for tally in spoiled):
        own = [tally for tally in spoiled if tally.actor == actor]
        steps = sum(tally.spoiled_steps for tally in own)
        log.warning("%d steps of the actor %s are set aside: %s", steps, actor, own[0].spoiled_by)


def _as_result(tallies: list[Tally]) -> RolloutResult:
    """Describe stored steps as a worker does its own."""
    steps = sum(tally.steps for tally in tallies)
    ended = [tally.outcome for tally in tallies if tally.outcome]
    outcomes = [(one.score, one.length, np.nan if one.success is None else one.success) for one in ended]
    sums: Sums = {}
    for tally in tallies:
        for name, (total, count) in tally.sums.items():
            earlier_total, earlier_count = sums.get(name, (0.0, 0))
            sums[name] = earlier_total + total, earlier_count + count
    rewards = [tally.rewards for tally in tallies if tally.rewards is not None]
    return RolloutResult(
        steps, pushed=steps, policy_updates=None, outcomes=np.array(outcomes, OUTCOME), rewards=rewards, tracked=sums
    )
