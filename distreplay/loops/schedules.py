"""Values that depend on the step count or on which env is acting."""

from __future__ import annotations

import numpy as np

from distreplay.loops.settings import WorkerSettings


def linear(start: float, final: float, steps: int, now: int) -> float:
    return final if now >= steps else start + (final - start) * now / steps


def epsilons(settings: WorkerSettings, worker: int, env_steps: int) -> np.ndarray:
    """The random-action rate of each of a worker's envs: Ape-X's ladder, dealt to the workers in turn."""
    total = settings.count * settings.envs
    if not settings.epsilon:
        return np.zeros(settings.envs)
    if total == 1:
        return np.array(
            [linear(settings.epsilon_start, settings.epsilon_final, settings.epsilon_steps or 0, env_steps)]
        )
    rungs = worker + settings.count * np.arange(settings.envs)
    return settings.epsilon ** (1 + 7 * rungs / (total - 1))
