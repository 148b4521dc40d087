"""Sends the scheduler's leases to the workers and the learner, and passes the learner's snapshots on."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from distreplay.checks.preflight import Setup
from distreplay.collecting.messages import RolloutResult
from distreplay.collecting.random_actions import epsilons
from distreplay.config.sections import PrioritySettings
from distreplay.core.errors import InputError, RunError
from distreplay.core.rpc import Reply
from distreplay.core.schedule import linear
from distreplay.core.snapshot import Arrays, Snapshot
from distreplay.envs.schedule import ramps_of
from distreplay.learning.messages import LearnerState, LearnResult
from distreplay.replay.routing.prefetch import Starved
from distreplay.runtime.driver.actor_pool import ActorPool, Call, ManagedActor
from distreplay.runtime.driver.actor_state import ActorState
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.reporting import Reporter
from distreplay.runtime.driver.scheduler import TURN_SECONDS, Scheduler
from distreplay.runtime.roles import LearnerRole, Role, WorkerRole

LEARN_SECONDS = 0.25  # that the learner works on one lease before it reports
STARVED_SECONDS = 30.0  # that the learner waits for batches which no worker can bring
STALL_PAUSE_SECONDS = 0.05
OFFLINE_BACKLOG = 2  # snapshots that may wait for an evaluator before an offline learner does

log = logging.getLogger(__name__)


class Training:
    """Drives the workers and the learner. Snapshots go by reference, so their arrays stay in the object store."""

    def __init__(
        self,
        setup: Setup,
        pool: ActorPool,
        counters: Counters,
        evals: EvalQueue,
        reporter: Reporter,
        fail: Callable[[Exception], None],
    ) -> None:
        self._setup = setup
        self._config = setup.config
        self._pool = pool
        self._counters = counters
        self._evals = evals
        self._reporter = reporter
        self._fail = fail
        self.scheduler = Scheduler(setup.config, counters, pool.backend.remote, setup.env.team_size)
        self.snapshot: Snapshot | None = None  # the newest
        self.undrained: dict[ManagedActor[WorkerRole], None] = {}  # the workers that may hold steps, in a fixed order
        self._given: dict[ManagedActor, Snapshot] = {}  # to each worker, last
        self._publishing: Call | None = None
        self._publishes_for_evaluations = setup.config.all_act_with_live_weights
        self._of_lost_learner = False  # whether the snapshot is of a learner that has been replaced since
        self._named_at = 0  # the count of steps set aside, when an absurd reading was last named
        self._at_break = True  # as the worker of an exclusive env last said
        self._starved_since: float | None = None
        self.stall: str | None = None  # why no steps are leased, if the journal is the cause
        self.backlogged_at = -math.inf  # when a worker last took no step, as too many of its pushes were unacknowledged
        self.refusals: dict[ManagedActor, str] = {}  # of the workers whose pushes wait for room on a shard's disk

    def start(self, actor: ManagedActor) -> None:
        if actor.role is Role.WORKER:
            self.scheduler.add_worker(actor.index)
            self._at_break = True
        elif actor is self._pool.learner:
            if self._pool.frozen.arrays is None:
                actor.send(self._pool.frozen.hold, LearnerRole.frozen_weights)
            self.publish()

    def drop(self, actor: ManagedActor, saved: LearnerState | None) -> None:
        if actor.role is Role.WORKER:
            self.scheduler.remove_worker(actor.index)
            self.undrained.pop(actor, None)
            self._given.pop(actor, None)
            self.refusals.pop(actor, None)
        elif actor is self._pool.learner:
            self.scheduler.reset_learner(saved.updates if saved else 0)
            self._of_lost_learner = self.snapshot is not None

    def step(self, now: float) -> None:
        if self.stall and not self._pool.backend.remote:  # all waits, or the stall's length would shape the run
            time.sleep(STALL_PAUSE_SECONDS)
            return
        # The learners go on only together. While one's envs are being built, another must neither wait for it within
        # an update, which would time out, nor use up the budget.
        beside = self._pool.workers[: self._config.workers_on_learners]
        if self._pool.learner.running and not any(worker.state is ActorState.CREATING for worker in beside):
            self._lease_updates(now)
        all_beside_run = len(beside) < 2 or all(worker.running for worker in beside)
        is_held_up = self.stall or self.has_lent_env
        if self.snapshot and self._pool.supervisor.has_replay and all_beside_run and not is_held_up:
            for index, lease in self.scheduler.lease_steps(now):
                if self._owes_turn(lease.first_step):
                    lease = replace(lease, yields=True)
                worker = self._pool.workers[index]
                new = None if worker.is_guest or self._given.get(worker) is self.snapshot else self.snapshot
                self._given[worker] = self.snapshot
                self.undrained[worker] = None
                worker.send(partial(self._collected, worker), WorkerRole.collect, lease, new)

    def drain(self) -> None:
        """Ask each idle worker that may hold steps to push them."""
        self.scheduler.collecting = False
        for worker in self.undrained:
            if not worker.calls:
                worker.send(partial(self._finished, worker), WorkerRole.finish)

    def received(self, result: RolloutResult) -> None:
        """Count steps that outside actors have brought."""
        self.scheduler.count(None, result)
        self._reporter.collected(result)
        self._name_absurd(result)
        if self.snapshot:
            self._queue_evaluation()
        if result.error:
            self._fail(result.error)

    def publish(self) -> None:
        """Have the learner put its weights in the object store, once it has used the leases that it holds."""
        learner = self._pool.learner
        self._publishing = learner.expect(self._published, partial(learner.handle.share, LearnerRole.weights))

    @property
    def up_to_date(self) -> bool:
        """Whether every update that is owed has been made, and is in the snapshot."""
        scheduler = self.scheduler
        learner = self._pool.learner
        idle = learner.running and not scheduler.update_leases and self._publishing not in learner.calls
        return idle and scheduler.updates_allowed() <= 0 and not self._unpublished and not self._of_lost_learner

    @property
    def lets_evaluate(self) -> bool:
        """Whether an evaluation may begin. On an exclusive env, the worker must be idle, and at a break or done."""
        if not self._config.takes_turns:
            return True
        worker = self._pool.workers[0]
        is_idle = worker.running and not self.scheduler.leased
        return worker.state is ActorState.FAILED or (is_idle and (self._at_break or not self.scheduler.collecting))

    @property
    def has_lent_env(self) -> bool:
        """Whether the worker stands still, so that an evaluation can have its exclusive env."""
        return self._at_break and self._owes_turn(self._counters.env_steps)

    def _owes_turn(self, env_steps: int) -> bool:
        """Whether an evaluation has, or at that count will wait for, the worker's exclusive env."""
        return self._config.takes_turns and (self._evals.busy or self._evaluation_is_due(env_steps))

    def schedules(self) -> dict[str, float]:
        """The present values of what changes over a run, by their TensorBoard names."""
        counters = self._counters
        workers = self._config.workers
        rate = self.scheduler.rate
        values = {}
        if self._config.replay.priority:
            values["replay/beta"] = self._beta()
        if workers.count and workers.epsilon:
            values["workers/epsilon"] = float(epsilons(workers, 0, counters.env_steps)[0])
        if not self._config.offline and rate.ratio:
            values["rate/balance"] = rate.balance(self.scheduler.counted_steps, counters.updates)
        for name, ramp in ramps_of(self._config.env.schedule).items():
            for place, level in np.ndenumerate(ramp.at(counters.env_steps, self._setup.env.as_built[name])):
                values["/".join(["schedule", name, *map(str, place)])] = float(level)
        return values

    def _beta(self) -> float:
        if (priority := self._config.replay.priority) is None:
            return PrioritySettings.beta
        now = self._counters.progress(self._config.offline)
        return linear(priority.beta, priority.beta_final, priority.beta_steps or 0, now)

    @property
    def _unpublished(self) -> int:
        return self._counters.updates - self.snapshot.updates if self.snapshot else 0

    def _lease_updates(self, now: float) -> None:
        scheduler = self.scheduler
        config = self._config
        horizon = self._evals.next_step
        if config.offline and len(self._evals.pending) > OFFLINE_BACKLOG + config.eval.workers:
            return
        at_rest = scheduler.updates_allowed(horizon) <= 0 and (not config.workers.count or not scheduler.collecting)
        due = self._unpublished >= (1 if at_rest else config.learner.publish_every)
        if self._publishes_for_evaluations and not at_rest:
            due = self._unpublished > 0 and self._evaluation_is_due(self._counters.env_steps)
        due |= self._of_lost_learner and self._unpublished >= 0
        if due and self._publishing not in self._pool.learner.calls:
            self.publish()
        seconds = TURN_SECONDS if self._pool.learner.guests else LEARN_SECONDS
        if not self._pool.backend.remote:
            seconds = scheduler.lease_seconds
        while updates := scheduler.lease_updates(now, horizon):
            for learner in self._pool.learners:
                on_answer = self._learned if learner is self._pool.learner else None
                learner.send(on_answer, LearnerRole.learn, updates, self._beta(), seconds)

    def _published(self, parts: tuple[Reply[Arrays], Reply[Arrays]]) -> None:
        """Pass weights on, unless they are a new learner's that has yet to catch up with those published before."""
        if self._unpublished < 0:
            return
        updates = self._counters.updates  # answers come in order, so the count is theirs
        self.snapshot = Snapshot(updates, *parts, self._pool.frozen.reference)
        self._of_lost_learner = False
        self._queue_evaluation()

    def _queue_evaluation(self) -> None:
        """Queue the newest snapshot for each evaluation step that the run has passed."""
        config = self._config
        snapshot = self.snapshot
        assert snapshot
        progress = snapshot.updates if config.offline else self._counters.env_steps
        while self._evaluation_is_due(progress):
            self._evals.add(self._evals.next_step, snapshot)

    def _evaluation_is_due(self, progress: int) -> bool:
        return self._evals.next_step <= progress and self._evals.next_step < self._config.run.env_steps

    def _collected(self, worker: ManagedActor, result: RolloutResult) -> None:
        self.scheduler.collected(worker.index, result, time.monotonic())
        self._at_break = result.at_break
        if result.steps:
            worker.has_stepped = True
        self._report(worker, result)
        if result.unsettled and not result.steps and not result.labelling:
            self.backlogged_at = time.monotonic()
        if not (self._publishes_for_evaluations and self._unpublished > 0):  # or else the next snapshot is queued
            self._queue_evaluation()
        if result.error:
            self._fail(result.error)

    def _finished(self, worker: ManagedActor, result: RolloutResult) -> None:
        self.scheduler.count(worker.index, result)
        self._report(worker, result)
        if not result.unsettled:
            self.undrained.pop(worker)

    def _report(self, worker: ManagedActor, result: RolloutResult) -> None:
        self._reporter.collected(result)
        self._name_absurd(result)
        if result.refusal:
            if not self.refusals:
                log.warning("%s The workers wait for room.", result.refusal)
            self.refusals[worker] = result.refusal
        else:
            self.refusals.pop(worker, None)

    def _name_absurd(self, result: RolloutResult) -> None:
        """Name an absurd reading: the first, and another whenever the count has doubled."""
        count = self._counters.set_aside
        if result.absurd and count >= 2 * self._named_at:
            self._named_at = count
            log.warning("%s %d steps are set aside so far.", result.absurd, count)

    def _learned(self, result: LearnResult) -> None:
        now = time.monotonic()
        scheduler = self.scheduler
        if result.updates > self._counters.updates:
            self._pool.supervisor.updated(now)
        self._reporter.learned(result)
        scheduler.learned(result)
        if not scheduler.starved or not all(shard.running for shard in self._pool.shards):
            self._starved_since = None
            return
        self._starved_since = self._starved_since or now
        hopeless = not scheduler.collecting or self._config.offline
        long_enough = hopeless or self._counters.stored > 2 * self._config.replay.min_size + 1000
        if scheduler.starved is Starved.NO_WINDOW and not result.updates and long_enough:
            window = self._setup.replay.spec.window
            raise InputError(f"agent.window is {window}, but no episode so far has that many steps. Lower it.")
        if hopeless and now - self._starved_since > STARVED_SECONDS and scheduler.starved is not Starved.NO_ANSWER:
            raise RunError(f"The learner cannot go on: {scheduler.starved.value}, and no more steps will come.")
