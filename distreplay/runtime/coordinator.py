"""The driver's loop. It owns the rate limit, and hands out work in short calls that it never waits on."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from distreplay.calls import Reply
from distreplay.config.sections import PrioritySettings
from distreplay.errors import ActorLost, InputError, RunError
from distreplay.loops.messages import Collected, Learned
from distreplay.loops.schedules import epsilons, linear
from distreplay.replay.rate import RateLimit
from distreplay.runtime.backends import Backend
from distreplay.runtime.crew import Call, Crew, Member
from distreplay.runtime.keeper import Keeper
from distreplay.runtime.ledger import Ledger
from distreplay.runtime.monitor import Monitor
from distreplay.runtime.needs import Needs
from distreplay.runtime.scoring import Scoring
from distreplay.runtime.supervisor import Supervisor

MAX_EVAL_BACKLOG = 2
MAX_SLICE_STEPS = 1024
DRAIN_SECONDS = 5.0  # that a stopping run gives its workers
STARVED_SECONDS = 30.0  # that the learner waits for batches which no worker can bring
PICTURE_SECONDS = 10.0


class Coordinator:
    def __init__(
        self,
        needs: Needs,
        backend: Backend,
        crew: Crew,
        keeper: Keeper,
        scoring: Scoring,
        monitor: Monitor,
        ledger: Ledger,
        began: float,
        interrupted: Callable[[], bool],
    ) -> None:
        self._setup, self._backend, self._crew, self._keeper = needs.setup, backend, crew, keeper
        self._scoring, self._monitor, self._ledger = scoring, monitor, ledger
        self._config = config = needs.setup.config
        self._began, self._ticked, self._interrupted = began, began, interrupted
        self.supervisor = Supervisor(needs, crew, keeper, ledger)
        self._rate = RateLimit(config.learner.updates_per_step, config.replay.min_size, config.learner.slack)
        if ledger.rate:
            self._rate = self._rate.after(RateLimit(**ledger.rate), ledger.stored, ledger.updates)
        ledger.rate = asdict(self._rate)
        self._in_flight = 2 if backend.remote else 1  # calls to one actor, so that it has the next at hand
        self._weights: Reply | None = None
        self._published = -1  # the updates behind those weights
        self._starved: tuple[str, float] | None = None  # why the learner gets no batch, and since when
        self._collecting = self._learning = True
        self._failure: Exception | None = None
        self._pictured = -math.inf
        self._samples: list[np.ndarray] = []

    def run(self) -> bool:
        """Train, then save. False if it stopped early; an actor's error is raised after the save."""
        ledger, budget = self._ledger, self._config.run.env_steps
        first = ledger.env_steps, ledger.updates
        ledger.finished = False
        self._until(lambda: self._stopping() or self._progress() >= budget)
        self._drain_workers()
        self._until(lambda: self._stopping() or (self._updates_allowed() <= 0 and self._weights_are_newest()))
        self._learning = False
        if not self._stopping():
            assert self._weights
            self._scoring.add(self._progress(), self._weights, final=True)
            self._until(lambda: self._stopping() or not self._scoring.queue)
            ledger.finished = not self._scoring.queue
        self._crew.evaluator.notes["dismissed"] = True
        moved = first != (ledger.env_steps, ledger.updates)
        if self.supervisor.started and (moved or (self._crew.learner.ready and not self._failure)):
            self._save_last()
        if self._failure:
            raise self._failure
        return ledger.finished or self._solved()

    # The loop

    def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.supervisor.step()
            if self.supervisor.started:
                self._dispatch()
            self._watch()
            self._crew.sleep(0.1)
            for member in self._crew.members:
                self._receive(member)

    def _receive(self, member: Member) -> None:
        try:
            try:
                for call in member.answered():
                    self._on_answer(member, call)
                self._crew.check_hang(member)
            except ActorLost as error:
                self._ledger.lose_unsent(member.notes.pop("unsent", 0))
                self.supervisor.on_death(member, error)
        except (InputError, RunError) as error:
            if member.role in ("learner", "shard"):
                raise
            self._failure = self._failure or error  # the learner and the replay are sound, so they are saved
            member.retire()

    def _on_answer(self, member: Member, call: Call) -> None:
        answer = call.result()
        if call.method in ("collect", "finish"):
            self._on_collected(member, answer, call.method == "finish")
        elif call.method == "learn":
            self._on_learned(answer)
        elif call.method == "weights":
            self._weights, self._published = call.reply, answer.updates
            member.notes["published"] = True
        elif call.method == "advance":
            if answer is not None and "dismissed" not in member.notes:
                self._monitor.scored(self._scoring.record(answer), answer)
        elif call.method == "device":
            self._monitor.progress.say(f"The learner runs on {answer}.")
        elif call.method == "preview":
            if answer is not None:
                self._monitor.frames(answer)
        elif call.method == "some_priorities":
            self._samples.append(np.array(answer))
        else:
            self.supervisor.on_answer(member, call.method, answer)

    def _on_collected(self, worker: Member, report: Collected, finished: bool) -> None:
        self._ledger.env_steps += report.steps
        self._ledger.stored += report.pushed
        self._ledger.episodes += len(report.outcomes)
        worker.notes["unsent"] = worker.notes.get("unsent", 0) + report.steps - report.pushed
        worker.notes["unlabelled"] = not report.steps and report.labelling > 0
        worker.notes["drained"] = finished and not report.unsettled
        self._monitor.collected(report)

    def _on_learned(self, report: Learned) -> None:
        self._ledger.updates = report.updates
        self._monitor.learned(report)
        if report.starved is None or report.metrics or not all(shard.ready for shard in self._crew.shards):
            self._starved = None  # a shard that is being replaced explains the wait
            return
        self._starved = report.starved, self._starved[1] if self._starved else time.monotonic()
        window, stored = self._setup.replay.spec.window, self._ledger.stored
        hopeless = not self._collecting or self._config.offline
        if not report.updates and "window" in report.starved and (hopeless or stored > 2 * self._rate.min_size + 1000):
            raise InputError(f"agent.window is {window}, but no episode so far has that many steps. Lower it.")
        if hopeless and time.monotonic() - self._starved[1] > STARVED_SECONDS:
            raise RunError(f"The learner cannot go on: {report.starved}, and no more steps will come.")

    # Handing out work

    def _dispatch(self) -> None:
        config, learner, scoring = self._config, self._crew.learner, self._scoring
        if learner.ready and "greeted" not in learner.notes:
            learner.notes["greeted"] = True
            learner.send("device")
            learner.send("weights")
        # In one process an evaluation goes first, or its duration would decide how far training gets meanwhile.
        if self._learning and not self._stopping() and (self._backend.remote or not scoring.queue):
            self._grant_updates()
            due = scoring.next_step <= self._progress() < config.run.env_steps
            if due and self._weights and (not config.offline or self._weights_are_newest()):
                scoring.add(scoring.next_step, self._weights)
            if self._collecting and self._weights:
                for worker in sorted(self._crew.workers, key=lambda w: w.notes.get("granted", 0)):
                    self._grant_steps(worker)
            if time.monotonic() - self._keeper.saved_at >= config.checkpoint.every_seconds:
                self.supervisor.save()
        if not self._stopping():
            scoring.dispatch(self._crew.evaluator)

    def _grant_updates(self) -> None:
        learner, settings = self._crew.learner, self._config.learner
        if not learner.ready:
            return
        granted = learner.outstanding("learn")
        allowed = self._updates_allowed() - sum(call.amount for call in granted)
        behind = self._ledger.updates - self._published
        at_rest = allowed <= 0 and not granted and (self._config.offline or not self._collecting)
        if (behind >= settings.publish_every or (behind and at_rest)) and not learner.outstanding("weights"):
            learner.send("weights")
        if allowed > 0 and len(granted) < self._in_flight:
            # Half the slack at a time, so that workers and learner overlap. In one process, little enough
            # that a signal is soon answered.
            count = int(min(allowed, max(settings.slack // 2, 1) if self._backend.remote else 16))
            learner.send("learn", count, self._beta(), self._backend.slice_seconds, amount=count)

    def _grant_steps(self, worker: Member) -> None:
        ledger, config = self._ledger, self._config
        if not worker.ready or len(worker.calls) >= self._in_flight:
            return
        granted = sum(call.amount for other in self._crew.workers for call in other.calls)
        room = min(config.run.env_steps, self._scoring.next_step) - ledger.env_steps - granted
        if room <= 0 or self._workers_wait(granted):
            return
        ratio, envs = self._rate.ratio, config.workers.envs
        steps = MAX_SLICE_STEPS if ratio is None else self._rate.slack / ratio / (2 * config.workers.count)
        if ratio is None and not self._backend.remote:
            steps = 16
        count = min(max(int(min(steps, MAX_SLICE_STEPS)) // envs, 1) * envs, room)
        assert self._weights
        is_new = worker.notes.get("weights") is not self._weights
        weights = self._backend.forward(self._weights) if is_new else None
        worker.notes.update(weights=self._weights, granted=ledger.env_steps + granted + 1)
        worker.send("collect", count, ledger.env_steps + granted, self._backend.slice_seconds, weights, amount=count)

    def _updates_allowed(self) -> float:
        ledger = self._ledger
        if self._config.offline:
            backlog = len(self._scoring.queue) > MAX_EVAL_BACKLOG
            return 0 if backlog else min(self._config.run.env_steps, self._scoring.next_step) - ledger.updates
        if self._rate.ratio is None and not self._collecting:
            return 0
        return self._rate.updates_allowed(ledger.stored, ledger.updates)

    def _workers_wait(self, granted: int = 0) -> str | None:
        if len(self._scoring.queue) > MAX_EVAL_BACKLOG:
            return "evaluator"
        if not any(shard.ready for shard in self._crew.shards[: self._config.replay.shards]):
            return "start"
        # A learner with nothing to draw cannot lower the balance. Only more steps can help it.
        needs_steps = self._starved is not None and "holds no" in self._starved[0]
        return (
            None
            if needs_steps or self._rate.may_collect(self._ledger.stored + granted, self._ledger.updates)
            else "learner"
        )

    def _beta(self) -> float:
        settings = self._config.replay.priority or PrioritySettings(beta_final=PrioritySettings.beta)
        return linear(settings.beta, settings.beta_final, settings.beta_steps or 0, self._progress())

    # Ending

    def _progress(self) -> int:
        return self._ledger.progress(self._config.offline)

    def _solved(self) -> bool:
        return self._ledger.reached(self._config.run.stop_metric, self._config.run.stop_at)

    def _stopping(self) -> bool:
        timed_out = time.monotonic() - self._began >= (self._config.run.max_seconds or math.inf)
        return timed_out or self._interrupted() or self._failure is not None or self._solved()

    def _weights_are_newest(self) -> bool:
        learner = self._crew.learner
        return (
            "published" in learner.notes
            and self._published == self._ledger.updates
            and not learner.outstanding("learn")
        )

    def _drain_workers(self) -> None:
        """Have each push its unfinished episodes. A hung one is not waited for."""
        self._collecting = False
        deadline = time.monotonic() + DRAIN_SECONDS

        def drained() -> bool:
            busy = [w for w in self._crew.workers if w.ready and "granted" in w.notes and not w.notes.get("drained")]
            for worker in busy:
                if not worker.calls:
                    worker.send("finish")
            return not busy or (self._stopping() and time.monotonic() > deadline)

        self._until(drained)

    def _save_last(self) -> None:
        supervisor = self.supervisor
        self._until(lambda: not supervisor.saving)
        before = supervisor.saves + self._ledger.failed_saves

        def saved() -> bool:
            if supervisor.saves + self._ledger.failed_saves > before:
                return True
            self._crew.require_placed([self._crew.learner, *self._crew.shards])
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
        now, ledger, crew = time.monotonic(), self._ledger, self._crew
        ledger.seconds += now - self._ticked
        if self._learning and crew.learner.ready and (self._config.offline or ledger.stored >= self._rate.min_size):
            ledger.learning_seconds += now - self._ticked
        self._ticked = now
        self._monitor.tick(self._waits(), self._note())
        if not self.supervisor.started or not self._monitor.due:
            return
        self._monitor.log(self.supervisor.stats, self._schedules())
        if self._samples:
            self._monitor.priorities(np.concatenate(self._samples))
            self._samples = []
        if now - self._pictured >= max(PICTURE_SECONDS, ledger.seconds / 20) and ledger.updates and self._learning:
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
            cause = "min_size" if self._ledger.stored < self._rate.min_size else "workers"
            waits["learner"] = "evaluator" if self._config.offline else cause
        if self._collecting and crew.workers and not any(worker.outstanding("collect") for worker in crew.workers):
            waits["workers"] = self._workers_wait() or "start"
        return waits

    def _note(self) -> str:
        """What matters more than the rate limit's usual waits."""
        members = [member for member in self._crew.members if not member.retired]
        if unplaced := [m.name for m in members if not m.place]:
            return f"waiting for CPUs, memory or a process for {_some(unplaced)}"
        if unready := [m.name for m in members if not m.ready]:
            return f"waiting for {_some(unready)} to start or load"
        if silent := [m for m in members if m.calls and time.monotonic() - m.heard > 5]:
            return f"waiting for {silent[0].name}, silent for {time.monotonic() - silent[0].heard:.0f} s"
        if self._collecting and any(worker.notes.get("unlabelled") for worker in self._crew.workers):
            return "workers: waiting for learned rewards"
        if self._starved:
            return f"learner: {self._starved[0]}"
        if not self._learning:
            return "saving" if self.supervisor.saving else "waiting for the last evaluation"
        return ""

    def _schedules(self) -> dict[str, Any]:
        ledger, workers = self._ledger, self._config.workers
        values = {"run/save_seconds": self.supervisor.save_seconds}
        if self._config.replay.priority:
            values["replay/beta"] = self._beta()
        if workers.count and workers.epsilon:
            values["workers/epsilon"] = float(epsilons(workers, 0, ledger.env_steps)[0])
        if workers.count and self._rate.ratio:
            values["rate/balance"] = self._rate.balance(ledger.stored, ledger.updates)
        return values


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
