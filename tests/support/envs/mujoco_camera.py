"""A file of its own, as MuJoCo chooses how to draw when it is first imported."""

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces


class Ball(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Box(-1, 1, (1,))

    def __init__(self):
        model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
        self.data = mujoco.MjData(model)
        self.camera = mujoco.Renderer(model, 32, 32)

    def reset(self, *, seed=None, options=None):
        self.camera.update_scene(self.data)
        return self.camera.render(), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}

    def close(self):
        self.camera.close()
