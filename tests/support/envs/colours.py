"""An env whose frames are plain colours, and a learned reward for them."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from distreplay.rewards.model import RewardModel

MEAN = "tests.support.reward_encoders:mean_colour"
SUBGOALS = np.eye(3, dtype=np.float32)
MODEL = RewardModel("frozen", (8, 8), SUBGOALS[2], 0.5, SUBGOALS, np.full(3, 0.3), {})
DRAWN = np.array([[9, 9, 9], [90, 90, 0], [200, 0, 0], [0, 30, 0], [9, 0, 80], [0, 0, 255], [40, 0, 9]], np.uint8)
SEEN = DRAWN[[0, 2, 1, 3, 6, 4, 5]]  # the camera sees other colours than the renderer draws


class Colours(gymnasium.Env):
    """Its colour is fixed by the step of its episode, which is 3 to 6 steps long. It pays 7 for each."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 1}
    action_space = spaces.Discrete(2)

    def __init__(self, cameras=("camera",), render_mode=None):
        self.render_mode = render_mode
        self.cameras = cameras
        images = {name: spaces.Box(0, 255, (32, 32, 3), np.uint8) for name in cameras}
        self.observation_space = spaces.Dict({"step": spaces.Box(0, 9, (1,)), **images})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.length = self.np_random.integers(3, 7)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 7.0, bool(self.steps == self.length), False, {}

    def observe(self):
        return {"step": np.float32([self.steps])} | dict.fromkeys(self.cameras, np.tile(SEEN[self.steps], (32, 32, 1)))

    def render(self):
        return np.tile(DRAWN[self.steps], (12, 10, 1))


def colours(num_envs, mode, render_mode=None, **options):
    envs = [lambda: Colours(**options, render_mode=render_mode)] * num_envs
    return SyncVectorEnv(envs, autoreset_mode=AutoresetMode(mode))


PLAIN = f"env.id={__name__}:Colours"
VECTOR = f"env.id={__name__}:colours env.vector=true env.kwargs.mode"
NO_CAMERA = "env.kwargs.cameras=[]"
