"""An env whose steps take time but no CPU, as those of a remote simulator or a robot do."""

import os
import time

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Sleepy(CartPoleEnv):
    """Each step sleeps. The first env to reach its 100th step and remove the file `stick` hangs there."""

    def __init__(self, seconds, stick=None):
        super().__init__()
        self.seconds, self.stick, self.steps = seconds, stick, 0

    def step(self, action):
        self.steps += 1
        time.sleep(self.seconds)
        if self.stick and self.steps == 100 and is_worker():
            try:
                os.unlink(self.stick)
            except FileNotFoundError:
                pass
            else:
                time.sleep(3600)
        return super().step(action)


def is_worker():
    import psutil

    return "RolloutWorker" in " ".join(psutil.Process().cmdline())


gymnasium.register("Sleepy-v0", Sleepy, max_episode_steps=500)
