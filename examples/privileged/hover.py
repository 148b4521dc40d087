"""A drone that must hover over a mark, by sensors that are far noisier than one step's movement."""

import gymnasium
import numpy as np
from gymnasium import spaces

SECONDS = 0.1  # of a step
THRUST = 3.0  # m/s² at the most, along each axis
DRAG = 1.0  # 1/s
WALL = 2.0  # metres from the mark


class Hover(gymnasium.Env):
    """`state` is the position and the velocity as the sensors read them. `privileged_state` is the truth.

    The reward is minus the distance from the mark.
    """

    def __init__(self, noise=0.5):
        self.noise = noise  # the deviation of each reading, in m or m/s
        readings = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.observation_space = spaces.Dict(state=readings, privileged_state=readings)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1.5, 1.5, 2)
        self.velocity = np.zeros(2)
        return self.observe(), {}

    def step(self, action):
        self.velocity += SECONDS * (THRUST * action - DRAG * self.velocity)
        moved = self.position + SECONDS * self.velocity
        self.position = moved.clip(-WALL, WALL)
        self.velocity[moved != self.position] = 0
        return self.observe(), -float(np.hypot(*self.position)), False, False, {}

    def observe(self):
        truth = np.concatenate([self.position, self.velocity], dtype=np.float32)
        return {"state": truth + self.noise * self.np_random.standard_normal(4, np.float32), "privileged_state": truth}
