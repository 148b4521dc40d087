"""An env whose steps can be told apart, an agent that turns NaN on request, and torn files."""

import shutil
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from distreplay.agents.algorithms.sac import SAC


class Numbered(gymnasium.Env):
    """Observes a number that it draws for each episode, and the step within it."""

    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, pause=0.0):
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.array([*self.np_random.random(2), 0], np.float32)
        self.steps = 0
        return self.obs.copy(), {}

    def step(self, action):
        time.sleep(self.pause)
        self.steps += 1
        self.obs[2] = self.steps / 5
        return self.obs.copy(), -abs(float(action[0]) - 0.5), False, self.steps == 5, {}


def turn_nan_when(patch, condition):
    """Have SAC's critic turn NaN in this process, once `condition` holds for its count of updates."""
    real = SAC.update

    def poisoned(self, *batches):
        if condition(int(self.updates)):
            next(self.critic.parameters()).data.fill_(float("nan"))
        return real(self, *batches)

    patch.setattr(SAC, "update", poisoned)


def tear(path, how, where=0.5):
    """Cut a file short, or flip one bit of it."""
    data = bytearray(path.read_bytes())
    at = int(where * len(data))
    if how == "cut":
        del data[at:]
    else:
        data[at] ^= 1
    path.write_bytes(data)


def remove_tree(folder):
    while folder.exists():  # a live run may write there meanwhile
        shutil.rmtree(folder, ignore_errors=True)
