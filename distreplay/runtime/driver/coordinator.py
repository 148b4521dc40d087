"""The driver's loop. It takes the actors' answers, never waits on one, and brings the run to its end."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from distreplay.core.errors import ActorLost, Diverged, InputError, RunError
from distreplay.runtime.driver.actor_pool import ActorPool, ManagedActor
from distreplay.runtime.driver.checkpointer import Checkpointer, SaveState
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.provisioner import Provisioner
from distreplay.runtime.driver.reporting import Reporter
from distreplay.runtime.driver.supervisor import START_SECONDS, Action
from distreplay.runtime.driver.training import Training
from distreplay.runtime.driver.waits import journal_wait, note, waits
from distreplay.runtime.needs import Needs
from distreplay.runtime.roles import LearnerRole, Role

if TYPE_CHECKING:
    from distreplay.runtime.driver.outside_actors import OutsideActors

DRAIN_SECONDS = 8.0  # that a stopping run gives its workers to push their steps
CHECK_SECONDS = 1.0  # between the checks that look at every actor
LARGE_BUILD = 16  # envs
TEST_GRACE_SHARE = 0.1  # of run.max_seconds, by which the test of the best policy may pass that
TEST_GRACE_SECONDS = 5.0, 300.0  # the least and the most


class Coordinator:
    def __init__(
        self,
        needs: Needs,
        pool: ActorPool,
        checkpointer: Checkpointer,
        evals: EvalQueue,
        reporter: Reporter,
        counters: Counters,
        interrupted: Callable[[], bool],
        outside: OutsideActors | None = None,
    ) -> None:
        self._outside = outside
        self._config, self._pool, self._supervisor = needs.setup.config, pool, pool.supervisor
        self._checkpointer, self._evals, self._reporter, self._counters = checkpointer, evals, reporter, counters
        self._provisioner = Provisioner(needs, pool, checkpointer, counters, outside.create if outside else None)
        self._training = Training(needs.setup, pool, counters, evals, reporter, self._fail)
        self._interrupted, self._checked = interrupted, time.monotonic()
        self._setup = needs.setup
        self._failure: Exception | None = None
        self._testing = False

    def run(self) -> bool:
        """Train, save, and test the best policy. Returns False if it stopped early. An error waits for the save."""
        counters = self._counters
        self._reporter.progress.say(str(self._setup.network))
        if self._setup.first_weights:
            self._reporter.progress.say(self._setup.first_weights.note)
        if levels := self._setup.eval_env.factory.settings.schedule:
            named = ", ".join(f"{name}={level}" for name, level in levels.items())
            self._reporter.progress.say(f"Evaluations play at {named}.")
        first, counters.finished = (counters.env_steps, counters.updates), False
        counters.tests_at_end = True
        self._until(lambda: self._stopping() or self._progress() >= self._config.run.env_steps)
        self._drain_workers()
        while True:  # once, unless the learner is lost meanwhile and has updates to make again
            self._score_last_policy()
            if self._reporter.failure:
                self._fail(self._reporter.failure)
            moved = first != (counters.env_steps, counters.updates)
            if self._supervisor.started and self._checkpointer.learner and (moved or not self._failure):
                self._save_last()
            if counters.finished or self._stopping():
                break
        done = counters.finished or self._solved()
        if not self._test_best_policy() and self._interrupted():
            done = False
        if error := self._evals.book.save():
            self._fail(RunError(f"The newest evaluations were not saved: {error}"))
        if failure := self._failure or self._reporter.failure:
            raise failure
        return done

    # The loop

    def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            now = time.monotonic()
            if now - self._checked >= CHECK_SECONDS:
                self._check(now)
            with self._handling():
                self._checkpointer.disk.finish()
            self._give_work(now)
            self._report()
            for actor in self._pool.listen(0.1):
                with self._handling(actor):
                    actor.receive()
            if not self._stopping():
                with self._handling():
                    self._evals.record_next()

    @contextlib.contextmanager
    def _handling(self, actor: ManagedActor | None = None) -> Iterator[None]:
        """Replace a lost actor, or stop the run on an error. Then do what the supervisor has decided."""
        try:
            try:
                yield
            except ActorLost as error:
                if actor is None:
                    raise
                self._pool.replace(actor, error)
        except Diverged:
            raise  # with no save, as the cause may be among the newest steps
        except (InputError, RunError) as error:
            self._fail(error)
            if actor:
                self._supervisor.failed(actor)
        for action, other in self._supervisor.decide(time.monotonic()):
            if action is Action.CREATE and not self._pool.backend.remote:
                self._show_build(other)
            self._provisioner.carry_out(action, other)
            if action is Action.START:
                self._start(other)
            elif action is Action.DROP:
                self._evals.drop(other)
                self._training.drop(other, self._checkpointer.learner)
                self._counters.finished &= other.role is not Role.LEARNER

    def _show_build(self, actor: ManagedActor) -> None:
        """In one process the progress line stands still while envs are built, so it first names any large build."""
        if (count := self._supervisor.env_counts.get(actor.role, 0)) >= LARGE_BUILD:
            self._reporter.progress.show(f"waiting for {actor.name} to build {count:,} envs")

    def _start(self, actor: ManagedActor) -> None:
        self._pool.write_roster()
        if actor.role is Role.LEARNER:
            who = "The learner" if len(self._pool.learners) == 1 else actor.name.capitalize()
            actor.send(lambda device: self._reporter.progress.say(f"{who} runs on {device}."), LearnerRole.device)
        if actor is self._pool.learner and self._checkpointer.learner is None:
            actor.send(
                self._checkpointer.copies.hold, LearnerRole.state
            )  # so that steps can be saved without a learner
        if actor.role is Role.INGEST and self._outside:
            self._outside.start()
        self._training.start(actor)

    def _check(self, now: float) -> None:
        pool, scheduler = self._pool, self._training.scheduler
        if (stalled := now - self._checked - CHECK_SECONDS) > 1:  # the machine was suspended, not the actors
            self._supervisor.suspended(stalled)
            scheduler.suspended(stalled)
        self._checked, learner = now, pool.learner
        if self._checkpointer.hurried is None and self._hurried():
            self._checkpointer.hurried = now
        limit = self._config.workers.hang_seconds + START_SECONDS
        if self._evals.scored_final and not self._testing and learner.node is None and now - learner.born > limit:
            self._fail(RunError("Ray found no place for a new learner. Resume the run to make its last updates."))
        if (journal := self._checkpointer.journal) and (error := journal.error) and not isinstance(error, OSError):
            self._fail(error)
        self._checkpointer.watch_folder()
        self._evals.book.save()
        pool.write_roster()
        if pool.backend.remote:
            for actor, error in pool.unreachable(now):
                with self._handling(actor):
                    raise error
            for index, seconds in scheduler.expire(now):
                with self._handling():
                    error = ActorLost(f"It held the last steps of the budget, and gave no answer for {seconds:.0f} s.")
                    pool.replace(pool.workers[index], error, excused=True)
            for shard, error in self._outside.overdue_shards(now) if self._outside else ():
                with self._handling(shard):
                    raise error
        pool.poll()

    def _give_work(self, now: float) -> None:
        checkpointer, stopping = self._checkpointer, self._stopping()
        checkpointer.step(now)  # first, so that in one process every step that a save holds has been counted
        if self._outside:
            taking = self._supervisor.started and self._training.scheduler.collecting and not stopping
            self._outside.step(self._training, taking)
        if self._testing:
            self._dispatch()
        elif self._supervisor.started and not stopping:
            # In one process an evaluation goes first, or its duration would decide how far training gets meanwhile.
            self._training.stall = checkpointer.stall(now)
            if self._pool.backend.remote or not self._evals.busy or not self._training.lets_evaluate:
                self._training.step(now)
            self._dispatch()
            if checkpointer.due:
                checkpointer.request()
        elif self._supervisor.loaded and not stopping:
            if checkpointer.error:
                self._fail(RunError(f"The run cannot start without its first checkpoint: {checkpointer.error}"))
            checkpointer.request()

    def _dispatch(self) -> None:
        if self._training.lets_evaluate:
            self._evals.dispatch(self._pool.evaluators)

    def _report(self) -> None:
        pool, training, reporter = self._pool, self._training, self._reporter
        scheduler, saving = training.scheduler, self._checkpointer.ending
        learning = scheduler.filled and pool.learner.running and (scheduler.collecting or not training.up_to_date)
        held = journal_wait(training, self._checkpointer.journal)
        fresh = self._evals.fresh
        reporter.tick(
            learning and not saving and not self._testing,
            waits(pool, training, held),
            lambda: note(pool, training, reporter, saving, held, fresh.progress()),
        )
        if self._supervisor.started and reporter.due and not self._testing:
            self._log()
            if not saving:
                reporter.ask_for_pictures(pool)

    def _log(self, last: bool = False) -> None:
        values = {"run/save_seconds": self._checkpointer.seconds, **self._training.schedules()}
        values |= self._outside.curves() if self._outside else {}
        self._reporter.log(self._pool.stats, values, last)

    # Ending

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error

    def _progress(self) -> int:
        return self._counters.progress(self._config.offline)

    def _solved(self) -> bool:
        return self._counters.solved(self._config)

    def _hurried(self) -> bool:
        """Whether a signal or the time limit ends the run, so that it may soon be killed."""
        return self._interrupted() or time.monotonic() - self._reporter.began >= (
            self._config.run.max_seconds or math.inf
        )

    def _stopping(self) -> bool:
        if self._testing or self._hurried() or self._reporter.stop or self._failure is not None:
            return True
        return self._solved() and not self._evals.fresh.series  # outside actors play the test while the run goes on

    def _drain_workers(self) -> None:
        """Have each worker push its unfinished episodes. A run that is stopping does not wait long for that."""
        deadline = time.monotonic() + DRAIN_SECONDS

        def drained() -> bool:
            self._training.drain()
            if self._checkpointer.journal and self._pool.backend.remote:
                self._checkpointer.journal.hurry()
            idle = not self._outside or self._outside.settled
            return (idle and not self._training.undrained) or (self._stopping() and time.monotonic() > deadline)

        self._until(drained)
        for worker in list(self._training.undrained):
            with self._handling():
                self._supervisor.failed(worker)  # so that the steps it holds are counted as lost

    def _score_last_policy(self) -> None:
        """Have the learner make the updates that it owes, and evaluate the result."""
        training, evals = self._training, self._evals
        while not self._stopping() and not evals.scored_final:
            self._until(lambda: self._stopping() or training.up_to_date)
            if training.snapshot and not self._stopping():
                evals.add(self._progress(), training.snapshot, final=True)
            self._until(lambda: self._stopping() or not evals.busy)
            if not self._stopping() and not evals.scored_final and self._pool.learner.running:
                training.publish()  # the snapshot was lost with its node
        self._until(lambda: self._stopping() or (training.up_to_date and not evals.busy))
        self._counters.finished = evals.scored_final and training.up_to_date and not evals.fresh.series

    def _test_best_policy(self) -> bool:
        """Have the evaluators test it, until a signal or soon after the time limit. Returns whether they finished."""
        if self._config.outside_only:
            return True
        limit = self._config.run.max_seconds or math.inf
        least, most = TEST_GRACE_SECONDS
        deadline = self._reporter.began + limit + min(max(TEST_GRACE_SHARE * limit, least), most)

        def cut_off() -> bool:
            return self._interrupted() or time.monotonic() >= deadline or bool(self._failure or self._reporter.failure)

        self._testing = True
        self._evals.begin_test()
        self._until(lambda: cut_off() or not self._evals.busy)
        return not self._evals.busy

    def _save_last(self) -> None:
        checkpointer, counters = self._checkpointer, self._counters
        checkpointer.ending = True
        self._until(lambda: checkpointer.state is SaveState.IDLE)
        checkpointer.request()
        self._until(lambda: checkpointer.state is SaveState.IDLE)
        checkpointer.ending = False
        if not checkpointer.error and (last := checkpointer.restorer.last) and (counters.finished or self._stopping()):
            saved = Counters(**last.manifest["ledger"])
            counters.updates, counters.finished = saved.updates, saved.finished
            counters.count_lost(last.replay.added)
            for stats, entry in zip(self._pool.stats, last.replay.stores, strict=True):
                if stats:
                    stats.update(size=entry["size"], **entry["counts"])
        self._log(last=True)
        if checkpointer.error:
            self._fail(RunError(f"The last checkpoint was not saved: {checkpointer.error}"))
