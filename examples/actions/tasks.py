"""Two small envs whose actions have several parts."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Dials(gymnasium.Env):
    """Turn six dials to zero at once. Each turns by -2 to 2 a step, so there are 5⁶ joint actions."""

    observation_space = spaces.MultiDiscrete([11] * 6, start=[-5] * 6)
    action_space = spaces.MultiDiscrete([5] * 6, start=[-2] * 6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.dials = self.np_random.integers(-5, 6, 6)
        return self.dials, {}

    def step(self, action):
        self.dials = np.clip(self.dials + action, -5, 5)
        done = not self.dials.any()
        return self.dials, -np.abs(self.dials).mean() / 5, done, False, {"is_success": done}


class Grasp(gymnasium.Env):
    """Move a hand to an object, and close it there. Closing it anywhere else ends the episode too."""

    observation_space = spaces.Box(-2, 2, (2,))
    action_space = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), gripper=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-1, 1, 2)
        return self.offset, {}

    def step(self, action):
        before = np.linalg.norm(self.offset)
        self.offset = np.clip(self.offset - 0.2 * action["arm"], -2, 2)
        after, closed = np.linalg.norm(self.offset), bool(action["gripper"])
        held = closed and after < 0.1
        return self.offset, before - after + held, closed, False, {"is_success": held}
