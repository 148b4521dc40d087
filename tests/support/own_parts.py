"""Plug-ins for the tests, sound and unsound."""

import gymnasium
import torch
from gymnasium.envs.classic_control import PendulumEnv
from torch import nn

from distreplay import Agent, Update
from examples.own_agent.ddpg import DDPG
from tests.support.envs.odd import Odd


def make_env(length=5):
    return Odd(length=length)


def nothing(*args, **kwargs):
    return None


def step_count(obs, action, next_obs, reward, info, times=1):
    return times * (10 * obs[1] + next_obs[1])


def whole_obs(obs, action, next_obs, reward, info):
    return next_obs


class Doubled(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return 2 * obs


class Encoder(nn.Module):
    def __init__(self, shape, width=4, flat=True):
        super().__init__()
        self.layer, self.flat = nn.LazyLinear(width), flat

    def forward(self, x):
        return self.layer(x.flatten(1)) if self.flat else self.layer(x.flatten(1))[..., None]


def jitter(by=0.1):
    return lambda x: x + by * torch.rand_like(x)


def first_row():
    return lambda x: x[:1]


class ColumnErrors(DDPG):
    def td_error(self, batch):
        return super().td_error(batch)[:, None]


class Crashing(DDPG):
    def update(self, batch):
        return batch.no_such_field


class WithoutPriorities(DDPG):
    td_error = DDPG.__base__.td_error


class Halved(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs[:2]


class OldStep(PendulumEnv):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, info


class OldReset(PendulumEnv):
    def reset(self):
        return super().reset()


class Spaceless(gymnasium.Env):
    pass


class HiddenActor(DDPG):
    learner_only = ("actor",)


class ActorAsCritic(DDPG):
    critic_parts = ("actor",)


class LooseTensor(DDPG):
    def __init__(self, *args):
        super().__init__(*args)
        self.tuner = torch.optim.SGD([torch.zeros(2, requires_grad=True)])


class Counting(DDPG):
    def __init__(self, *args):
        super().__init__(*args)
        self.updates = 0


class Wild(DDPG):
    def act(self, obs, explore):
        return super().act(obs, explore) + 9


class Dropping(DDPG):
    def __init__(self, *args):
        super().__init__(*args)
        self.actor.insert(0, nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5)))

    def train(self, batches):
        raise NotImplementedError


def fails_late():
    """An augmentation that passes the checks at the start."""
    calls = iter(range(60))
    return lambda x: x if next(calls, None) is not None else {}["late"]


class Clock(Agent):
    """Its action is the number of updates behind its weights."""

    def __init__(self, settings, obs, action):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(1), requires_grad=False)

    def act(self, obs, explore):
        return self.count.expand(len(obs["obs"]), 1)

    def update(self, batch):
        self.count += 1
        return Update(torch.ones_like(batch.reward), {})
