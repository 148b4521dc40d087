"""A goal env of your own: walk to a point. With `compute_reward` and these three keys, hindsight works on it."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    def __init__(self, radius=0.1):
        self.radius = radius
        point = spaces.Box(-1, 1, (2,))
        self.observation_space = spaces.Dict(observation=point, achieved_goal=point, desired_goal=point)
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        reward = float(self.compute_reward(self.position, self.goal, {}))
        return self.observe(), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        """For one pair of goals, or for a batch of them."""
        return (np.linalg.norm(achieved - desired, axis=-1) < self.radius) - 1.0

    def observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}
