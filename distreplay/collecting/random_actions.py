"""When a worker's envs take uniform actions in the place of the policy's."""

from functools import lru_cache

import numpy as np

from distreplay.acting.exploration import random_override
from distreplay.collecting.settings import WorkerSettings
from distreplay.core.actions import ActionParts
from distreplay.core.actor import Override
from distreplay.core.schedule import Schedule, linear
from distreplay.core.steps import Leaves
from distreplay.envs.description import EnvDescription


class RandomActions:
    """A worker's `Exploration`: all of the run's first steps, then each env's share. Keep `env_steps` up to date."""

    def __init__(self, settings: WorkerSettings, worker: int, env: EnvDescription, rng: np.random.Generator) -> None:
        self.env_steps = 0
        self._settings = settings
        self._worker = worker
        self._team_size = env.team_size
        self._parts = ActionParts(env.action)
        self._rng = rng

    def __call__(self, obs: Leaves, rows: np.ndarray) -> Override | None:
        if self.env_steps < (self._settings.random_steps or 0):
            return Override(self._parts.random(len(rows), self._rng, self._parts.legal(obs)), np.array(True))
        if not self._settings.epsilon:
            return None
        rates = epsilons(self._settings, self._worker, self.env_steps)[rows // self._team_size]
        return random_override(self._parts, obs, rates, self._rng)


def epsilons(settings: WorkerSettings, worker: int, env_steps: int) -> np.ndarray:
    """The random-action rate of each of a worker's envs: a schedule's, or Ape-X's rates, assigned round-robin."""
    total = settings.count * settings.envs
    if not settings.epsilon:
        return np.zeros(settings.envs)
    if isinstance(settings.epsilon, Schedule):
        return np.full(settings.envs, settings.epsilon.at(env_steps))
    if total == 1:
        steps = settings.epsilon_steps or 0
        return np.array([linear(settings.epsilon_start, settings.epsilon_final, steps, env_steps)])
    return _ladder(settings.epsilon, worker, settings.count, settings.envs)


@lru_cache
def _ladder(highest: float, worker: int, workers: int, envs: int) -> np.ndarray:
    return highest ** (1 + 7 * (worker + workers * np.arange(envs)) / (workers * envs - 1))
