"""An env whose every frame can be checked by itself: its first four bytes say what the rest is."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from distreplay.envs.tasks.dot import Dot

SIDE = 64


def frame(number, noise):
    rng = np.random.default_rng(number)
    pixels = rng.integers(0, 256, SIDE * SIDE, np.uint8) if noise else np.arange(SIDE * SIDE).astype(np.uint8)
    pixels[rng.integers(len(pixels), size=5)] = 7
    pixels[:4] = list(int(number).to_bytes(4))
    return pixels.reshape(SIDE, SIDE)


def number_of(pixels):
    return int.from_bytes(pixels[0, :4].tobytes())


class Camera(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (SIDE, SIDE), np.uint8), spaces.Box(-1, 1, (1,))

    def __init__(self, noise=False):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = int(self.np_random.integers(2**31))
        return frame(self.number, self.noise), {}

    def step(self, action):
        self.number += 1
        return frame(self.number, self.noise), 0.0, False, False, {}


gymnasium.register("Camera-v0", Camera, max_episode_steps=20)


class TwoCameras(gymnasium.Env):
    """Renders a list of a black and a white picture, or what is given as `drawn`."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, render_mode=None, drawn=None):
        self.render_mode = render_mode
        self.drawn = drawn

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 0.0, True, False, {}

    def render(self):
        return self.drawn or [np.full((8, 8, 3), shade, np.uint8) for shade in (0, 255)]


def two_cameras(num_envs, render_mode=None):
    return gymnasium.vector.SyncVectorEnv([lambda: TwoCameras(render_mode)] * num_envs)


class SplitDot(Dot):
    """One camera shows only the target and the other only the dot, so a policy needs both."""

    def __init__(self, size=28):
        super().__init__(size)
        self.observation_space = spaces.Dict(front=self.observation_space, wrist=self.observation_space)

    def _observe(self):
        return {"front": self._draw(self._target), "wrist": self._draw(self._dot)}


gymnasium.register("SplitDot-v0", SplitDot, max_episode_steps=20, disable_env_checker=True)
