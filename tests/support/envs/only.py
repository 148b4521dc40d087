"""Envs of which only one may exist. Each holds a file lock, and writes all that happens to it into a log."""

import fcntl
import json
import os
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from tests.support.envs.goals import Reach
from tests.support.envs.levels import Pair

ONLY = "env.exclusive=true env.id=tests.support.envs.only"
LENGTH = 7
OBS = spaces.Box(0, 1e6, (3,))  # the episode's number, its step, and the level


def logged(folder, event):
    path = Path(folder, "log")
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return [values for name, *values in rows if name == event]


class Seat:
    """Taking it fails while another has it."""

    def __init__(self, folder=None):
        folder = Path(folder or os.environ["ONLY_FOLDER"])
        self._log = (folder / "log").open("a", buffering=1)
        self.note("built", os.getpid())
        fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def note(self, *row):
        print(json.dumps(row), file=self._log)

    def close(self):
        if not self._log.closed:
            self.note("closed")
            self._log.close()


class Robot(gymnasium.Env):
    """Pays its level at each step."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = OBS
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, folder=None, length=LENGTH, render_mode=None, masks=False):
        self.seat = Seat(folder)
        self.length = length
        self.render_mode = render_mode
        self.level = 1.0
        self.episode = 0
        self.info = {"action_mask": np.ones(2, bool)} if masks else {}
        self.action_space = spaces.Discrete(2) if masks else self.action_space

    def reset(self, *, seed=None, options=None):
        self.seat.note("reset", seed)
        self.episode += 1
        self.steps = 0
        return np.float32([self.episode, 0, self.level]), self.info

    def step(self, action):
        self.steps += 1
        obs = [self.episode, self.steps, self.level]
        self.seat.note("step", *obs)
        return np.float32(obs), self.level, False, self.steps == self.length, dict(self.info)

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def close(self):
        self.seat.close()


def robot(folder, render_mode=None):
    """A function has no metadata to say whether its env can render."""
    return gymnasium.wrappers.RecordEpisodeStatistics(Robot(folder, render_mode=render_mode))


def distance_reward(achieved, desired, info):
    return -np.linalg.norm(achieved - desired, axis=-1)


class GoalRobot(Reach):
    """It has all goal functions but `compute_terminated`, and no copy of it can be built to call them."""

    compute_terminated = None

    def __init__(self, folder):
        super().__init__(dense=True)
        self.seat = Seat(folder)
        self.level = 1.0

    def sample_goals(self, count):
        raise AssertionError

    def close(self):
        self.seat.close()


class Simulator(VectorEnv):
    """Resets in the step that ends an episode, and can shorten its episodes, as Isaac Lab does."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = OBS
    single_action_space = Robot.action_space
    max_episode_steps = LENGTH

    def __init__(self, num_envs, folder=None):
        self.seat = Seat(folder)
        self.num_envs = num_envs
        self.level = 1.0
        self.episodes = 0
        self.state = np.zeros((num_envs, 3), np.float32)
        self.limits = np.full(num_envs, LENGTH)

    def reset(self, *, seed=None, options=None):
        self.seat.note("reset", seed)
        self._begin(np.arange(self.num_envs))
        return self.state.copy(), {}

    def shorten_episodes(self, steps):
        self.limits = steps.copy()

    def step(self, actions):
        self.state[:, 1] += 1
        self.state[:, 2] = self.level
        last = self.state.copy()
        for row in last.tolist():
            self.seat.note("step", *row)
        truncated = last[:, 1] == self.limits
        self._begin(truncated.nonzero()[0])
        return self.state.copy(), last[:, 2], np.zeros(self.num_envs, bool), truncated, {"final_obs": last}

    def close_extras(self):
        self.seat.close()

    def _begin(self, rows):
        for row in rows:
            self.episodes += 1
            self.state[row] = self.episodes, 0, self.level
        self.limits[rows] = LENGTH


class Twins(Pair):
    def __init__(self, folder):
        super().__init__()
        self.seat = Seat(folder)

    def action_space(self, agent):
        return Robot.action_space

    def close(self):
        self.seat.close()
