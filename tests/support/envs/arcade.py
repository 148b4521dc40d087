"""A game of three lives that pays 30, and wrappers that hide that. Each life has 4 steps, and each step pays 2.5."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

LIFE, GAME, PAY = 4, 12, 2.5


class Arcade(gymnasium.Env):
    """Observes the steps of its game. `counter` is what it calls its lives."""

    observation_space = spaces.Box(0, GAME, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, counter="lives"):
        self.counter = counter

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {self.counter: 3}

    def step(self, action):
        assert self.steps < GAME
        self.steps += 1
        return (
            np.full(1, self.steps, np.float32),
            PAY,
            self.steps == GAME,
            False,
            {self.counter: 3 - self.steps // LIFE},
        )


class Restarting(gymnasium.Wrapper):
    """Ends an episode at each lost life. Its reset begins a new game."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or self.unwrapped.steps % LIFE == 0, truncated, info


class GoingOn(Restarting):
    """Its reset goes on with the game, whatever the seed, after `idle` steps."""

    def __init__(self, env, idle=0):
        super().__init__(env)
        self.idle = idle
        self.is_over = True

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        self.newest = obs, info
        return obs, reward, terminated or self.unwrapped.steps % LIFE == 0, truncated, info

    def reset(self, **options):
        for _ in range(self.idle):
            if not self.is_over:
                self.step(0)
        return self.env.reset(**options) if self.is_over else self.newest


class Won(gymnasium.Wrapper):
    """Ends the game with a success at its sixth step."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or obs[0] == 6, truncated, info | {"is_success": obs[0] == 6}


ENDS = {"restarting": Restarting, "going on": GoingOn}


def wrapped(ends):
    return wrappers.ClipReward(ENDS[ends](Arcade()), -1, 1)


def copies(num_envs, ends, mode, processes=False):
    kind = AsyncVectorEnv if processes else SyncVectorEnv
    return wrappers.vector.ClipReward(kind([lambda: ENDS[ends](Arcade())] * num_envs, autoreset_mode=mode), -1, 1)


class Arcades(VectorEnv):
    metadata: ClassVar = {"autoreset_mode": AutoresetMode.DISABLED}
    single_observation_space = Arcade.observation_space
    single_action_space = Arcade.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.steps = np.zeros(num_envs, int)

    def reset(self, *, seed=None, options=None):
        self.steps[options["reset_mask"] if options else slice(None)] = 0
        return np.float32(self.steps[:, None]), {}

    def step(self, actions):
        self.steps += 1
        over = self.steps == GAME
        info = {"lives": 3 - self.steps // LIFE}
        return np.float32(self.steps[:, None]), np.full(self.num_envs, PAY), over, np.zeros_like(over), info


class VectorEnds(VectorWrapper):
    def __init__(self, env, ends):
        super().__init__(env)
        self.goes_on = ends == "going on"

    def step(self, actions):
        obs, reward, self.over, truncated, info = self.env.step(actions)
        return obs, reward, obs[:, 0] % LIFE == 0, truncated, info

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options={"reset_mask": self.over} if options and self.goes_on else options)


def native(num_envs, ends):
    return wrappers.vector.ClipReward(VectorEnds(Arcades(num_envs), ends), -1, 1)


class Duo(ParallelEnv):
    """Two agents who share one game, and are each paid its rewards."""

    metadata: ClassVar = {}

    def __init__(self):
        self.game = Arcade()
        self.possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return Arcade.observation_space

    def action_space(self, agent):
        return Arcade.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, value) for value in self.game.reset())

    def step(self, actions):
        result = self.game.step(0)
        self.agents = [] if result[2] else self.agents
        return tuple(dict.fromkeys(actions, value) for value in result)


class TeamEnds(BaseParallelWrapper):
    """Also clips the rewards."""

    def __init__(self, env, ends):
        super().__init__(env)
        self.goes_on = ends == "going on"
        self.is_over = True

    def step(self, actions):
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        self.is_over = terminations["left"]
        self.newest = obs, infos
        ended = self.is_over or obs["left"][0] % LIFE == 0
        return obs, dict.fromkeys(rewards, 1.0), dict.fromkeys(obs, ended), truncations, infos

    def reset(self, seed=None, options=None):
        return self.newest if self.goes_on and not self.is_over else self.env.reset(seed=seed)


def team(ends):
    return TeamEnds(Duo(), ends)


def seven(obs, action, next_obs, reward, info):
    return 7


gymnasium.register(
    "ClippedArcade-v0", Arcade, additional_wrappers=(wrappers.ClipReward.wrapper_spec(min_reward=-1, max_reward=1),)
)
