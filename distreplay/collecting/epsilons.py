"""Schedules over env steps, and the exploration rate of each env."""

from functools import lru_cache

import numpy as np

from distreplay.collecting.settings import WorkerSettings
from distreplay.core.schedule import Schedule


def linear(start: float, final: float, steps: int, now: int) -> float:
    return final if now >= steps else start + (final - start) * now / steps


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
