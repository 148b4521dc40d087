"""A user's own code, written as the manual of 0.1.0 says to write it."""

import signal

import gymnasium
import numpy as np
import torch
from torch import nn

from distreplay import Agent, Transitions, Update


def make_env(gravity):
    return gymnasium.make("Pendulum-v1", g=gravity)


class Interrupting(gymnasium.Wrapper):
    """At its 150th step, which the checks before a run do not reach, it raises the named signal or else an error."""

    def __init__(self, env, signal_name=None):
        super().__init__(env)
        self.signal_name, self.steps = signal_name, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 150:
            if self.signal_name is None:
                raise ZeroDivisionError
            signal.raise_signal(signal.Signals[self.signal_name])
        return self.env.step(action)


def constant_reward(obs, action, next_obs, reward, info, value):
    return value


def encoder(shape, width):
    return nn.Linear(shape[0], width)


def dropout(rate):
    return lambda x: x * (torch.rand_like(x) > rate)


def idle(env):
    return lambda obs: 0 * env.action_space.low


def mean_colour(gain):
    return lambda frames: gain * frames.mean((2, 3))


class OwnAgent(Agent):
    """It reads every attribute that an agent is promised, so a run fails if one is missing."""

    learner_only = ("spare",)

    def __init__(self, settings, obs, action, constant):
        super().__init__()
        assert all(hasattr(self, name) for name in ("optimizers", "updates", "metrics", "team"))
        assert settings.lr > 0 and settings.tau > 0 and list(settings.hidden) == [4]
        state, torque = obs.leaves["obs"], action.leaves["action"]
        assert (state.shape, state.dtype, torque.low.min(), torque.high.max()) == ((3,), "float32", -2, 2)
        self.constant, self.critic, self.spare = constant, nn.Linear(3, 1), nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), settings.lr)

    def act(self, obs, explore):
        return torch.full((len(obs["obs"]), 1), self.constant)

    def td_error(self, batch):
        assert isinstance(batch, Transitions) and batch.action.shape == (len(batch.reward), 1)
        target = batch.reward + batch.discount * self.critic(batch.next_obs["obs"])[:, 0]
        return (self.critic(batch.obs["obs"])[:, 0] - target.detach()).abs()

    def update(self, batch):
        error = self.td_error(batch)
        loss = (batch.weight * error**2).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return Update(td_error=error, metrics={"loss/own": loss})


class Doors(gymnasium.Env):
    """One of three doors is locked, as its info says."""

    observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        locked = int(self.np_random.integers(3))
        return locked, {"action_mask": (np.arange(3) != locked).astype(np.int8)}

    def step(self, action):
        obs, info = self.reset()
        return obs, float(action), False, False, info


class Levers(gymnasium.Env):
    """Its action is two levers, or with `mixed` a dial and a lever."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, mixed=False):
        dial_and_lever = gymnasium.spaces.Dict(dial=gymnasium.spaces.Box(-1, 1), lever=gymnasium.spaces.Discrete(2))
        self.action_space = dial_and_lever if mixed else gymnasium.spaces.MultiDiscrete([2, 3], start=[0, -1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], float(gymnasium.spaces.flatten(self.action_space, action)[0]), False, False, {}
