"""Plug-ins for the tests, sound and unsound."""

import gymnasium
import torch
from torch import nn

from examples.own_agent.ddpg import DDPG
from tests.odd_envs import Odd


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
