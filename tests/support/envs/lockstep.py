"""A vector env that costs almost nothing, and whose episodes all end together."""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

LOCKSTEP = "env.id=tests.support.envs.lockstep:Lockstep env.vector=true"
SIDE = 32


class Lockstep(VectorEnv):
    """Observes (env, step) and pays 1. With `camera`, it sees a moving dot on a background of each env's own."""

    def __init__(self, num_envs, length=1000, camera=False):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        picture = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.single_observation_space = picture if camera else spaces.Box(0, 1e4, (2,))
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self._length = length
        self._backgrounds = None
        if camera:
            self._backgrounds = np.random.default_rng(0).integers(255, size=(num_envs, *picture.shape), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return self._observe(), {}

    def step(self, actions):
        none = np.zeros(self.num_envs, bool)
        if self._steps == self._length:
            return self.reset()[0], np.zeros(self.num_envs), none, none, {}
        self._steps += 1
        return self._observe(), np.ones(self.num_envs), none, none | (self._steps == self._length), {}

    def _observe(self):
        if self._backgrounds is None:
            return np.stack([np.arange(self.num_envs), np.full(self.num_envs, self._steps)], 1).astype(np.float32)
        frames = self._backgrounds.copy()
        frames[:, self._steps // SIDE, self._steps % SIDE] = 255
        return frames
