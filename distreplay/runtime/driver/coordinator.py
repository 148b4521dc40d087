"""The driver's loop: it takes the actors' answers, never waits on one, and brings the run to its end."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from distreplay.errors import ActorLost, InputError, RunError
from distreplay.loops.messages import LearnResult, RolloutResult
from distreplay.loops.schedules import epsilons
from distreplay.runtime.checks.needs import Needs
from distreplay.runtime.driver.actor_pool import Call, Crew, Member
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.reporting import Reporter
from distreplay.runtime.driver.scheduler import Dispatcher
from distreplay.runtime.driver.supervisor import Supervisor

DRAIN_SECONDS = 5.0  # that a stopping run gives its workers
STARVED_SECONDS = 30.0  # that the learner waits for batches which no worker can bring
PICTURE_SECONDS = 10.0


class Coordinator:
    def __init__(
        self,
        needs: Needs,
        crew: Crew,
        keeper: Checkpointer,
        scoring: EvalQueue,
        monitor: Reporter,
        counters: Counters,
        began: float,
        interrupted: Callable[[], bool],
    ) -> None:
        self._setup, self._config, self._crew, self._keeper = needs.setup, needs.setup.config, crew, keeper
        self._scoring, self._monitor, self._counters = scoring, monitor, counters
        self._began, self._ticked, self._interrupted = began, began, interrupted
        self.supervisor = Supervisor(needs, crew, keeper, counters)
        self._dispatcher = Dispatcher(self._config, crew, scoring, counters)
        self._learning = self._scoring_counts = True
        self._failure: Exception | None = None
        self._no_graph: str | None = None
        self._pictured = -math.inf
        self._samples: list[np.ndarray] = []

    def run(self) -> bool:
        """Train, then save. False if it stopped early; an actor's error is raised after the save."""
        counters, budget, work = self._counters, self._config.run.env_steps, self._dispatcher
        first = counters.env_steps, counters.updates
        counters.finished = False
        self._until(lambda: self._stopping() or self._progress() >= budget)
        self._drain_workers()
        self._until(lambda: self._stopping() or (work.updates_allowed() <= 0 and work.weights_are_newest()))
        self._learning = False
        if not self._stopping():
            assert work.weights
            self._scoring.add(self._progress(), work.weights, final=True)
            self._until(lambda: self._stopping() or not self._scoring.queue)
            counters.finished = not self._scoring.queue
        self._scoring_counts = False
        moved = first != (counters.env_steps, counters.updates)
        if self.supervisor.started and (moved or (self._crew.learner.ready and not self._failure)):
            self._save_last()
        if failure := self._failure or self._monitor.failure:
            raise failure
        return counters.finished or self._solved()

    # The loop

    def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.supervisor.step()
            if self.supervisor.started:
                self._dispatch()
            self._watch()
            for member in self._crew.listen(0.1):
                self._receive(member)
            for member, error in self._crew.sweep():
                self._receive(member, error)

    def _receive(self, member: Member, lost: ActorLost | None = None) -> None:
        try:
            try:
                if lost:
                    raise lost
                for call in member.answered():
                    self._on_answer(member, call)
            except ActorLost as error:
                self.supervisor.on_death(member, error)
        except (InputError, RunError) as error:
            if member.role in ("learner", "shard"):
                raise
            self._failure = self._failure or error  # the learner and the replay are sound, so they are saved
            member.retire()
        if member.role == "worker":
            self._dispatcher.offer(member)

    def _on_answer(self, member: Member, call: Call) -> None:
        answer = call.result()
        if call.method in ("collect", "finish"):
            self._on_collected(member, answer, call.method == "finish")
        elif call.method == "learn":
            if member is self._crew.learner:
                self._on_learned(answer)
        elif call.method == "weights":
            self._dispatcher.publish(answer)
        elif call.method == "advance":
            if answer is not None and self._scoring_counts:
                self._monitor.scored(self._scoring.record(answer), answer)
        elif call.method == "device":
            who = "The learner" if len(self._crew.learners) == 1 else member.name.capitalize()
            self._monitor.progress.say(f"{who} runs on {answer}.")
        elif call.method == "preview":
            if answer is not None:
                self._monitor.frames(answer)
        elif call.method == "some_priorities":
            self._samples.append(np.array(answer))
        else:
            self.supervisor.on_answer(member, call.method, answer)

    def _on_collected(self, worker: Member, report: RolloutResult, finished: bool) -> None:
        self._counters.env_steps += report.steps
        self._counters.stored += report.pushed
        self._counters.episodes += len(report.outcomes)
        worker.life.unsent += report.steps - report.pushed
        worker.life.unlabelled = not report.steps and report.labelling > 0
        worker.life.drained = finished and not report.unsettled
        self._monitor.collected(report)

    def _on_learned(self, report: LearnResult) -> None:
        if report.updates and not self._counters.updates and self._counters.first_update_seconds is None:
            self._counters.first_update_seconds = round(time.monotonic() - self._began, 2)
        self._counters.updates = report.updates
        self._monitor.learned(report)
        if report.no_graph and report.no_graph != self._no_graph:
            self._no_graph = report.no_graph
            self._monitor.progress.say(f"The update runs with no CUDA graph, as {report.no_graph}.")
        explained = report.metrics or not all(shard.ready for shard in self._crew.shards)
        seconds = self._dispatcher.starve(why := None if explained else report.starved)
        if why is None:
            return
        window, stored = self._setup.replay.spec.window, self._counters.stored
        hopeless = not self._dispatcher.collecting or self._config.offline
        if not report.updates and "window" in why and (hopeless or stored > 2 * self._config.replay.min_size + 1000):
            raise InputError(f"agent.window is {window}, but no episode so far has that many steps. Lower it.")
        if hopeless and seconds > STARVED_SECONDS and "holds no" in why:
            raise RunError(f"The learner cannot go on: {why}, and no more steps will come.")

    def _dispatch(self) -> None:
        crew, stopping = self._crew, self._stopping()
        if crew.learner.ready and not crew.learner.life.greeted:
            crew.learner.life.greeted = True
            crew.write_roster()
            for learner in crew.learners:
                learner.send("device")
            crew.learner.send("weights")
        # In one process an evaluation goes first, or its duration would decide how far training gets meanwhile.
        if self._learning and not stopping and (crew.backend.remote or not self._scoring.queue):
            self._dispatcher.step()
            if time.monotonic() - self._keeper.saved_at >= self._config.checkpoint.every_seconds:
                self.supervisor.save()
        if not stopping:
            self._scoring.dispatch(crew.evaluator)

    # Ending

    def _progress(self) -> int:
        return self._counters.progress(self._config.offline)

    def _solved(self) -> bool:
        return self._counters.reached(self._config.run.stop_metric, self._config.run.stop_at)

    def _stopping(self) -> bool:
        timed_out = time.monotonic() - self._began >= (self._config.run.max_seconds or math.inf)
        return timed_out or self._interrupted() or self._monitor.stop or self._failure is not None or self._solved()

    def _drain_workers(self) -> None:
        """Have each push its unfinished episodes. A hung one is not waited for."""
        self._dispatcher.collecting = False
        deadline = time.monotonic() + DRAIN_SECONDS

        def drained() -> bool:
            busy = [w for w in self._crew.workers if w.ready and w.life.given and not w.life.drained]
            for worker in busy:
                if not worker.calls:
                    worker.send("finish")
            return not busy or (self._stopping() and time.monotonic() > deadline)

        self._until(drained)

    def _save_last(self) -> None:
        supervisor = self.supervisor
        self._until(lambda: not supervisor.saving)
        before = supervisor.saves + self._counters.failed_saves

        def saved() -> bool:
            if supervisor.saves + self._counters.failed_saves > before:
                return True
            self._crew.require_placed(self._crew.learners)
            supervisor.save()
            return False

        self._until(saved)
        if self._keeper.last and not supervisor.save_error:
            stores = self._keeper.last.replay.stores
            for stats, entry in zip(supervisor.stats, stores, strict=True):
                if stats:
                    stats.update(size=entry["size"], **entry["counts"])
        self._monitor.log(supervisor.stats, self._schedules(), last=True)
        if supervisor.save_error:
            raise self._failure or RunError(f"The last checkpoint was not saved: {supervisor.save_error}")

    # Showing

    def _watch(self) -> None:
        now, counters, crew = time.monotonic(), self._counters, self._crew
        counters.seconds += now - self._ticked
        filled = self._config.offline or counters.stored >= self._dispatcher.rate.min_size
        if self._learning and crew.learner.ready and filled:
            counters.learning_seconds += now - self._ticked
        self._ticked = now
        self._monitor.tick(self._waits(), self._note)
        if not self.supervisor.started or not self._monitor.due:
            return
        self._monitor.log(self.supervisor.stats, self._schedules())
        if self._samples:
            self._monitor.priorities(np.concatenate(self._samples))
            self._samples = []
        if now - self._pictured >= max(PICTURE_SECONDS, counters.seconds / 20) and counters.updates and self._learning:
            self._pictured = now
            if self._setup.sees_images and crew.learner.ready:
                crew.learner.send("preview")
            for shard in crew.shards:
                if self._config.replay.priority and shard.ready:
                    shard.send("some_priorities", 2048)

    def _waits(self) -> dict[str, str | None]:
        crew, waits = self._crew, dict[str, str | None]()
        if not crew.learner.ready or not self.supervisor.started:
            waits["learner"] = "start"
        elif self._learning and not crew.learner.outstanding("learn"):
            cause = "min_size" if self._counters.stored < self._dispatcher.rate.min_size else "workers"
            waits["learner"] = "evaluator" if self._config.offline else cause
        if self._dispatcher.collecting and not self._config.offline and not crew.granted["worker"]:
            waits["workers"] = self._dispatcher.workers_wait() or "start"
        return waits

    def _note(self) -> str:
        """What matters more than the rate limit's usual waits."""
        crew, work = self._crew, self._dispatcher
        members = [member for member in crew.members if not member.retired]
        if unplaced := [m for m in members if not m.place]:
            role, running = unplaced[0].role, sum(worker.ready for worker in crew.workers)
            names = _some([m.name for m in unplaced if m.role == role])
            so_far = f"{running or 'none'} of {len(crew.workers)} workers running; " if role == "worker" else ""
            return f"{so_far}waiting for a place for {names} ({crew.backend.wants(role)})"
        if unready := [m.name for m in members if not m.ready]:
            return f"waiting for {_some(unready)} to start or load"
        if silent := [m for m in members if m.calls and time.monotonic() - m.heard > 5]:
            return f"waiting for {silent[0].name}, silent for {time.monotonic() - silent[0].heard:.0f} s"
        if work.collecting and any(worker.life.unlabelled for worker in crew.workers):
            return "workers: waiting for learned rewards"
        if work.starved:
            return f"learner: {work.starved[0]}"
        if not self._learning:
            return "saving" if self.supervisor.saving else "waiting for the last evaluation"
        return ""

    def _schedules(self) -> dict[str, Any]:
        counters, workers = self._counters, self._config.workers
        values = {"run/save_seconds": self.supervisor.save_seconds}
        if self._config.replay.priority:
            values["replay/beta"] = self._dispatcher.beta()
        if workers.count and workers.epsilon:
            values["workers/epsilon"] = float(epsilons(workers, 0, counters.env_steps)[0])
        if workers.count and self._dispatcher.rate.ratio:
            values["rate/balance"] = self._dispatcher.rate.balance(counters.stored, counters.updates)
        return values


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
