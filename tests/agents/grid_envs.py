"""An env whose observation is a grid or a camera image, declared as public envs declare theirs."""

import gymnasium
import numpy as np
from gymnasium import spaces

# Each kind's space, and the value of a lit cell.
KINDS = {
    "minatar": (spaces.Box(0, 1, (10, 10, 4), bool), 1),
    "minigrid": (spaces.Box(0, 255, (7, 7, 3), np.uint8), 8),
    "camera": (spaces.Box(0, 255, (32, 32, 3)), 255),
}


class Lamp(gymnasium.Env):
    """One of the top two rows is lit, and naming it pays 1. An episode has five steps."""

    def __init__(self, kind="minatar"):
        self.observation_space, self._value = KINDS[kind]
        self.action_space = spaces.Discrete(2)

    def lit(self, row):
        obs = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        obs[row, :, 0] = self._value
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._row = 0, self.np_random.integers(2)
        return self.lit(self._row), {}

    def step(self, action):
        reward, self._row = float(action == self._row), self.np_random.integers(2)
        self._steps += 1
        return self.lit(self._row), reward, False, self._steps == 5, {}


class Switches(Lamp):
    def __init__(self):
        self.observation_space, self.action_space = spaces.MultiBinary(10), spaces.Discrete(2)

    def lit(self, row):
        return np.eye(10, dtype=np.int8)[row]


def flat_encoder(shape):
    from torch import nn

    return nn.Linear(*shape, 4)
