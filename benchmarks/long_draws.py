"""Draws whose cost must not follow the episodes' length or the buffer's size: `python -m benchmarks.long_draws`."""

import numpy as np
from gymnasium.spaces import Box

from benchmarks.common import machine, race
from distreplay import Derived, Episode, Prioritized, ReplayBuffer

RNG = np.random.default_rng(0)


def filled(steps, length, **options):
    """A full buffer of 17 + 6 floats a step, and a function that adds one more episode."""
    spaces = Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,))
    replay = ReplayBuffer(*spaces, steps + steps // length, priority=Prioritized(0.6), seed=0, **options)
    obs, action, reward = (RNG.random(shape, np.float32) for shape in ((length + 1, 17), (length, 6), length))
    episode, priorities = Episode(obs=obs, action=action, reward=reward, terminated=False), RNG.lognormal(size=length)
    for _ in range(steps // length):
        replay.add(episode, priorities)
    return replay, lambda: replay.add(episode, priorities)


def return_to_go(length, wanted=True):
    replay, _ = filled(1_000_000, length, derived=Derived(return_to_go=wanted))
    return lambda: replay.sample(256)


def whole_episodes(steps):
    replay, add = filled(steps, 100, whole_episodes=True)
    errors = RNG.lognormal(size=(8, 100))

    def call():
        add()
        replay.update_priorities(replay.sample_episodes(8).key, errors)

    return call


def main():
    calls = {"sample(256), 1M steps, no return-to-go": return_to_go(1000, wanted=False)}
    for length in (1000, 100_000):
        calls[f"sample(256) with the return-to-go, episodes of {length:,}"] = return_to_go(length)
    for steps in (100_000, 10_000_000):
        calls[f"add, sample_episodes(8) and update; episodes of 100, {steps:,} steps"] = whole_episodes(steps)
    print(machine())
    for name, seconds in race(calls, 20).items():
        print(f"{seconds * 1e6:10,.0f} µs  {name}")


if __name__ == "__main__":
    main()
