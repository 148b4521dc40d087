"""The uniform actions that a run's config asks of its outside actors, handed out as allowances."""

import threading

from distreplay.client.allowance import Allowance
from distreplay.collecting.random_actions import linear
from distreplay.collecting.settings import WorkerSettings
from distreplay.config.schema import Config
from distreplay.core.schedule import Schedule

STRETCHES = 32  # of equal length, into which the rest of a changing rate is cut


class RandomActions:
    """Its owner keeps `env_steps` up to date. All the random steps go to the first actor that asks.

    If several shared them, each that lost its link would take those that the others have taken too.
    """

    def __init__(self, config: Config, warming_up: str | None = None) -> None:
        assert config.ingest
        self._workers = config.workers
        self._default_epsilon = config.agent.default_epsilon
        self._epsilon = config.ingest.epsilon or 0.0
        asked = config.workers.random_steps if config.ingest.random_steps == "workers" else config.ingest.random_steps
        self._random_steps = asked or 0
        self.env_steps: int | None = None
        self.warming_up = warming_up  # the actor that takes the random steps
        self._lock = threading.Lock()

    def allowance(self, actor: str | None, waiting: int) -> Allowance:
        """What an actor may take after its `waiting` steps, which the run has not counted.

        One that gives no name cannot count either, so it gets only the lowest rate that the run will reach.
        """
        end = self._last_change()
        if actor is None or self.env_steps is None:
            return Allowance(epsilon=min(self._rate(self.env_steps or 0), self._rate(end)))
        now = self.env_steps + waiting
        with self._lock:
            self.warming_up = self.warming_up or actor
        random_steps = max(self._random_steps - now, 0) if actor == self.warming_up else 0
        early = []
        if now < end:
            length = -(-(end - now) // STRETCHES)
            for start in range(now, end, length):
                lowest = min(self._rate(start), self._rate(start + length))
                early.append((start + length - now, lowest))
        return Allowance(random_steps, tuple(early), self._rate(end))

    def _rate(self, step: int) -> float:
        if self._epsilon != "workers":
            return float(self._epsilon)
        workers = self._workers
        if isinstance(workers.epsilon, Schedule):
            return workers.epsilon.at(step)
        lone_env = linear(workers.epsilon_start, workers.epsilon_final, workers.epsilon_steps or 0, step)
        if workers.epsilon == self._default_epsilon and workers.epsilon_start != WorkerSettings.epsilon_start:
            return lone_env if workers.epsilon else 0.0
        return min(lone_env, workers.epsilon or 0.0)  # a lone env would start at 1, whatever `epsilon` is

    def _last_change(self) -> int:
        """The step from which the rate stays as it is."""
        if self._epsilon != "workers":
            return 0
        if isinstance(self._workers.epsilon, Schedule):
            return self._workers.epsilon.steps or 0
        return self._workers.epsilon_steps or 0
