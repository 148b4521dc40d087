"""The owner of the rate limit. It hands out steps and updates in short calls, and publishes the weights."""

from __future__ import annotations

import time
from dataclasses import asdict

from distreplay.config.schema import Config
from distreplay.config.sections import PrioritySettings
from distreplay.loops.messages import Weights
from distreplay.loops.schedules import linear
from distreplay.rpc import Reply
from distreplay.runtime.driver.actor_pool import Crew, Member
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.rate_limit import RateLimit

MAX_EVAL_BACKLOG = 2
MIN_SLICE_STEPS, MAX_SLICE_STEPS = 16, 1024
SLACK = 100


def default_slack(config: Config) -> int:
    """Enough that every worker can have two calls, none so short that more workers mean more calls a step."""
    steps = 2 * config.workers.count * max(MIN_SLICE_STEPS, config.workers.envs)
    return max(SLACK, int(steps * (config.learner.updates_per_step or 0)))


class Dispatcher:
    def __init__(self, config: Config, crew: Crew, scoring: EvalQueue, counters: Counters) -> None:
        self._config, self._crew, self._backend = config, crew, crew.backend
        self._scoring, self._counters = scoring, counters
        self.rate = RateLimit(
            config.learner.updates_per_step, config.replay.min_size, config.learner.slack or default_slack(config)
        )
        if counters.rate:
            self.rate = self.rate.after(RateLimit(**counters.rate), counters.stored, counters.updates)
        counters.rate = asdict(self.rate)
        self._in_flight = 2 if self._backend.remote else 1  # calls to one actor, so that it has the next at hand
        # Each answer costs the driver some time, so many workers report less often.
        self._worker_seconds = self._backend.slice_seconds * min(max(config.workers.count / 16, 1), 8)
        self._free: dict[Member, None] = {}  # the workers that may have room for a call, longest waiting first
        self._published = -1  # the updates behind the weights
        self.weights: Reply | None = None
        self.starved: tuple[str, float] | None = None  # why the learner gets no batch, and since when
        self.collecting = True

    def offer(self, worker: Member) -> None:
        self._free[worker] = None

    def publish(self, weights: Weights) -> None:
        self.weights, self._published = self._backend.publish(weights), weights.updates
        self._crew.learner.life.published = True

    def starve(self, why: str | None) -> float:
        """Returns how long the learner has had no batch."""
        self.starved = None if why is None else (why, self.starved[1] if self.starved else time.monotonic())
        return time.monotonic() - self.starved[1] if self.starved else 0.0

    def step(self) -> None:
        config, scoring = self._config, self._scoring
        self._grant_updates()
        due = scoring.next_step <= self._counters.progress(config.offline) < config.run.env_steps
        if due and self.weights and (not config.offline or self.weights_are_newest()):
            scoring.add(scoring.next_step, self.weights)
        while self.collecting and self.weights and self._free and (count := self._steps_allowed()):
            worker = next(iter(self._free))
            del self._free[worker]
            if worker.ready and len(worker.calls) < self._in_flight:
                self._grant_steps(worker, count, self.weights)
                self.offer(worker)

    def updates_allowed(self) -> float:
        counters = self._counters
        if self._config.offline:
            backlog = len(self._scoring.queue) > MAX_EVAL_BACKLOG
            return 0 if backlog else min(self._config.run.env_steps, self._scoring.next_step) - counters.updates
        if self.rate.ratio is None and not self.collecting:
            return 0
        return self.rate.updates_allowed(counters.stored, counters.updates)

    def workers_wait(self) -> str | None:
        if len(self._scoring.queue) > MAX_EVAL_BACKLOG:
            return "evaluator"
        if not any(shard.ready for shard in self._crew.shards[: self._config.replay.shards]):
            return "start"
        # A learner with nothing to draw cannot lower the balance. Only more steps can help it.
        if self.starved is not None and "holds no" in self.starved[0]:
            return None
        steps = self._counters.stored + self._crew.granted["worker"]
        return None if self.rate.may_collect(steps, self._counters.updates) else "learner"

    def weights_are_newest(self) -> bool:
        learner = self._crew.learner
        return learner.life.published and self._published == self._counters.updates and not learner.outstanding("learn")

    def beta(self) -> float:
        settings = self._config.replay.priority or PrioritySettings(beta_final=PrioritySettings.beta)
        now = self._counters.progress(self._config.offline)
        return linear(settings.beta, settings.beta_final, settings.beta_steps or 0, now)

    def _grant_updates(self) -> None:
        learner = self._crew.learner
        if not learner.ready:
            return
        granted = learner.outstanding("learn")
        allowed = self.updates_allowed() - sum(call.amount for call in granted)
        behind = self._counters.updates - self._published
        at_rest = allowed <= 0 and not granted and (self._config.offline or not self.collecting)
        due = behind >= self._config.learner.publish_every or (behind and at_rest)
        if due and not learner.outstanding("weights"):
            learner.send("weights")
        if allowed > 0 and len(granted) < self._in_flight:
            # Half the slack at a time, so that workers and learner overlap. In one process, little enough
            # that a signal is soon answered.
            count = int(min(allowed, max(self.rate.slack // 2, 1) if self._backend.remote else 16))
            for member in self._crew.learners:
                member.send("learn", count, self.beta(), self._backend.slice_seconds, amount=count)

    def _steps_allowed(self) -> int:
        """In the next call to a worker."""
        config, ratio, envs = self._config, self.rate.ratio, self._config.workers.envs
        room = min(config.run.env_steps, self._scoring.next_step) - self._counters.env_steps
        room -= self._crew.granted["worker"]
        if room <= 0 or self.workers_wait():
            return 0
        if ratio is None:
            steps: float = MAX_SLICE_STEPS if self._backend.remote else MIN_SLICE_STEPS
        else:
            steps = min(self.rate.slack / ratio / (2 * config.workers.count), MAX_SLICE_STEPS)
        return min(max(int(steps) // envs, 1) * envs, room)

    def _grant_steps(self, worker: Member, count: int, weights: Reply) -> None:
        new = None if worker.life.given is weights else self._backend.forward(weights)
        worker.life.given = weights
        taken = self._counters.env_steps + self._crew.granted["worker"]
        worker.send("collect", count, taken, self._worker_seconds, new, amount=count)
