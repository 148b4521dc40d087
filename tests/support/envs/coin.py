"""Episodes of one step, whose outcome no policy can change."""

import itertools
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs.odd import Odd


class Coin(gymnasium.Env):
    """Succeeds, and pays 1, with the chance `heads`. With `pays`, each env pays those in turn and then the last.

    It adds each seed that it is given to the file `seeds`. If the file `trigger` exists at an env's `after`-th seed,
    it removes that and sends its process `signal_name`. From that seed on, each step sleeps for `pause` seconds.
    """

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, heads=0.5, pays=None, seeds=None, trigger=None, after=0, signal_name="SIGKILL", pause=0.0):
        self.heads = heads
        self.pays = pays and itertools.chain(pays, itertools.repeat(pays[-1]))
        self.seeds = seeds
        self.trigger = trigger
        self.after = after
        self.signal_name = signal_name
        self.pause = pause
        self.seeded = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed and seed % 2**30)
        if seed is not None:
            self.seeded += 1
            if self.seeds:
                with open(self.seeds, "a") as file:
                    print(seed, file=file)
            if self.trigger and self.seeded == self.after and Path(self.trigger).exists():
                Path(self.trigger).unlink()
                os.kill(os.getpid(), getattr(signal, self.signal_name))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.pause and self.seeded >= self.after:
            time.sleep(self.pause)
        won = bool(self.np_random.random() < self.heads)
        reward = next(self.pays) if self.pays else won
        return np.zeros(1, np.float32), float(reward), True, False, {"is_success": won}


class LooseCoin(Coin):
    """All copies toss with one generator that no reset seeds, so each evaluation has luck of its own."""

    generator = np.random.default_rng(0)

    def step(self, action):
        self.np_random = self.generator
        return super().step(action)


class BeginnersLuck(Odd):
    """Its very first step pays 100 more. Otherwise it is deterministic: its seeds change nothing."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 100 * (self.total == 1), *rest


def toss(evaluations=70):
    """The config of a run that has so many evaluations of ten tosses, and would stop at 80%."""
    return {
        "env": {"id": f"{__name__}:Coin"},
        "agent": {"name": "dqn", "hidden": [4]},
        "run": {"env_steps": 4 * evaluations, "stop_at": 0.8, "stop_metric": "success"},
        "replay": {"min_size": 2, "capacity": 2000},
        "learner": {"batch_size": 2, "updates_per_step": 0.25, "publish_every": 1, "compile": False},
        "eval": {"every_steps": 4, "episodes": 10},
        "runtime": {"mode": "serial"},
    }
