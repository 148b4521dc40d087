"""Buffers of images, and what they must hold."""

import numpy as np
from gymnasium import spaces

from distreplay import Episode

SCREEN = spaces.Box(0, 255, (84, 84), np.uint8)


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 84, 84), np.uint8)


def add(replay, obs, **more):
    steps = len(next(iter(obs.values())) if isinstance(obs, dict) else obs) - 1
    replay.add(Episode(obs=obs, action=np.zeros(steps, int), reward=np.zeros(steps), terminated=False), **more)


def assert_holds(replay, films):
    """Every step that is held has its frames. Returns the (episode, step) of each."""
    batch = replay.get(replay.keys())
    held = list(zip(batch.episode.tolist(), batch.step.tolist(), strict=True))
    for (episode, step), obs, next_obs in zip(held, batch.obs, batch.next_obs, strict=True):
        assert obs.tobytes() + next_obs.tobytes() == films[episode][step : step + 2].tobytes()
    return held
