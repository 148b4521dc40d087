"""Envs whose sensors give an absurd reading now and then, and a robot that must not move."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

ACTIONS = []  # that any Glitch in this process was given


class Glitch(gymnasium.Env):
    """It observes its count of calls and a sensor, and pays 1. In the calls `at`, the sensor or reward is `value`."""

    def __init__(self, at=(), value=3.4e38, where="obs", length=10, dtype="float32"):
        self.observation_space = spaces.Box(-1, 1, (2,), dtype)
        self.action_space = spaces.Box(-1, 1, (1,))
        self._at, self._value, self._where, self._length = at, value, where, length
        self._calls = 0

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self._read()[0], {}

    def step(self, action):
        ACTIONS.append(float(action[0]))
        self._steps += 1
        return *self._read(), False, self._steps == self._length, {}

    def _read(self):
        self._calls += 1
        faulty = self._at == "always" or self._calls in self._at
        sensor = self._value if faulty and self._where == "obs" else 0.5
        return np.array([self._calls, sensor]), self._value if faulty and self._where == "reward" else 1.0


def glitches(num_envs, mode, **options):
    """A vector env in which only the first env has the fault."""
    makers = [lambda: Glitch(**options), *[Glitch] * (num_envs - 1)]
    return SyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode])


def game(**options):
    from pettingzoo import ParallelEnv

    class Game(ParallelEnv):
        possible_agents = ("faulty", "sound")
        members = {"faulty": Glitch(**options), "sound": Glitch()}  # noqa: RUF012

        def observation_space(self, agent):
            return self.members[agent].observation_space

        def action_space(self, agent):
            return self.members[agent].action_space

        def reset(self, seed=None, options=None):
            self.agents = list(self.possible_agents)
            return {agent: self.members[agent].reset()[0] for agent in self.agents}, {}

        def step(self, actions):
            results = {agent: self.members[agent].step(action) for agent, action in actions.items()}
            self.agents = [agent for agent in self.agents if not results[agent][3]]
            return tuple({agent: result[i] for agent, result in results.items()} for i in range(5))

    return Game()


MOVES = []  # of any Robot or Gripper in this process


class Robot(gymnasium.Env):
    """Its methods for goals and frames need no reset. It notes each call that would move it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, choices=0, masked=False, blind=False, render_mode=None):
        self.render_mode, self._blind = render_mode, blind
        parts = {key: spaces.Box(-1, 1, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
        if masked:
            parts["action_mask"] = spaces.MultiBinary(choices)
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Discrete(choices) if choices else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        MOVES.append("reset")
        return self.observation_space.sample(), {}

    def step(self, action):
        MOVES.append("step")
        obs = self.observation_space.sample()
        return obs, self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}), False, False, {}

    def render(self):
        return None if self._blind else np.zeros((48, 64, 3), np.uint8)

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.1)

    def sample_goals(self, count):
        return self.np_random.uniform(-1, 1, (count, 2))


class Gripper(gymnasium.Wrapper):
    """A wrapper that is hardware itself."""

    def reset(self, **options):
        MOVES.append("open")
        return super().reset(**options)


class Peeking(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        env.reset()
