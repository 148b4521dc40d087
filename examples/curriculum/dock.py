"""A craft with momentum that must come to rest at a small dock. Nothing but docking tells it how well it does."""

import gymnasium
import numpy as np
from gymnasium import spaces

RADIUS = 0.06  # of the dock
SLOW = 0.03  # the highest speed at which it can dock


class Dock(gymnasium.Env):
    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))
        self.action_space = spaces.Box(-1, 1, (2,))
        self.distance = (0.9, 1.0)  # the range from which each episode's start is drawn

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.position = self.np_random.uniform(*self.distance) * np.array([np.cos(angle), np.sin(angle)])
        self.velocity = np.zeros(2)
        return self.observe(), {}

    def step(self, action):
        self.velocity = 0.7 * self.velocity + 0.02 * action
        self.position = self.position + self.velocity
        docked = bool(np.linalg.norm(self.position) < RADIUS and np.linalg.norm(self.velocity) < SLOW)
        return self.observe(), -1.0, docked, False, {"is_success": docked}

    def observe(self):
        return np.float32([*(5 * self.position), *(15 * self.velocity)])
