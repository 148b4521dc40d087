"""Envs with attributes for a schedule to set. Each observes its level, so that steps and scores show it."""

from dataclasses import dataclass, field
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from tests.support.envs.goals import Reach

LEVELS = "env.id=tests.support.envs.levels"
LENGTH = 5
OBS = spaces.Box(-99, 99, (2,))  # the level now, and at the episode's reset


@dataclass
class Push:
    range: tuple = (-0.1, 0.1)
    params: dict = field(default_factory=lambda: {"mass": 1.0, "start": 0.0})


class Level(gymnasium.Env):
    """Pays its level at each step."""

    def __init__(self, level=0.0, difficulty=None, size=2):
        self.observation_space = spaces.Box(-99, 99, (size,))
        self.action_space = spaces.Discrete(2)
        self.level = level if difficulty is None else difficulty
        self.cfg = Push()
        self.obstacles = 1
        self.share = 0
        self.gains = np.zeros((3, 2), np.float32)
        self.name = "level"

    @property
    def fixed(self):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.at_reset = self.level
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.level, False, self.steps == LENGTH, {}

    def observe(self):
        return np.resize(np.float32([self.level, self.at_reset]), self.observation_space.shape)


class Shared(Level):
    """All instances in a process have one level."""

    SETTINGS: ClassVar = {"level": 0.0}
    level = property(lambda self: self.SETTINGS["level"], lambda self, level: None)


class Passes(gymnasium.Wrapper):
    def __init__(self, env, bonus=0.0):
        super().__init__(env)
        self.bonus = bonus

    def step(self, action):
        obs, *rest = self.env.step(action)
        return obs + np.float32(self.bonus), *rest


class Longer(gymnasium.wrappers.TimeLimit):
    """Puts a limit of 25 steps in the place of all other ends."""

    def __init__(self, env):
        super().__init__(env.unwrapped, 25)

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        return obs, reward, False, self._elapsed_steps == 25, info


def in_turn(num_envs):
    return SyncVectorEnv([lambda: Passes(Level())] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


def in_processes(num_envs):
    return AsyncVectorEnv([Level] * num_envs)


class Levels(VectorEnv):
    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = OBS
        self.single_action_space = spaces.Discrete(2)
        self.max_episode_steps = LENGTH
        self.level = 0.0
        self.steps = np.zeros(num_envs, int)
        self.obs = np.zeros((num_envs, 2), np.float32)

    def reset(self, *, seed=None, options=None):
        rows = options["reset_mask"] if options else slice(None)
        self.steps[rows] = 0
        self.obs[rows] = self.level
        return self.obs, {}

    def step(self, actions):
        self.steps += 1
        self.obs[:, 0] = self.level
        truncated = self.steps == self.max_episode_steps
        return self.obs, np.full(self.num_envs, self.level), np.zeros(self.num_envs, bool), truncated, {}


class Pair(ParallelEnv):
    metadata: ClassVar = {"render_modes": []}
    possible_agents = ("a", "b")

    def __init__(self):
        self.level = 0.0

    def observation_space(self, agent):
        return OBS

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.steps = 0
        self.at_reset = self.level
        return self.for_all(np.float32([self.level, self.at_reset])), self.for_all({})

    def step(self, actions):
        self.steps += 1
        results = np.float32([self.level, self.at_reset]), self.level / 2, False, self.steps == LENGTH, {}
        self.agents = [] if self.steps == LENGTH else self.agents
        return tuple(map(self.for_all, results))

    def for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)


def wrapped_pair():
    """Its wrapper shows the game's attributes, but setting one on it changes nothing."""
    return BaseParallelWrapper(Pair())


class Target(Reach):
    """A goal counts as reached within `radius`. With `from_info`, its function reads that in the step's info."""

    def __init__(self, from_info=False):
        super().__init__()
        self.radius = 0.05
        self.wind = 0.0
        self.from_info = from_info

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        info = {"radius": self.radius}
        return obs, self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info), terminated, truncated, info

    def compute_reward(self, achieved, desired, info):
        radius = info["radius"] if self.from_info else self.radius
        return (np.linalg.norm(achieved - desired, axis=-1) < radius) - 1.0
