"""Small envs that misbehave on request. A config names them as tests.support.envs.odd:Odd-v0."""

import contextlib
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Odd(gymnasium.Env):
    """Observes a random number that it draws at reset, its step count and its thread count.

    `fault` strikes at its `after`-th step in all; with `once`, only while that file does not exist.
    Each step sleeps for `pause` seconds.
    """

    def __init__(self, length=10, fault=None, after=25, once=None, bound=1.0, size=3, pause=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = spaces.Box(-bound, bound, (1,))
        self.length, self.fault, self.after, self.once, self.total = length, fault, after, once, 0
        self.obs, self.pause = np.zeros(size, np.float32), pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:3] = self.np_random.random(), 0, int(os.environ.get("OMP_NUM_THREADS", 0))
        return self.obs, {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.total += 1
        self.obs[1] += 1
        reward = -abs(float(action[0]))
        if self.total == self.after and self.fault and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            if self.fault == "raise":
                raise ZeroDivisionError("the gripper fell off")
            if self.fault == "hang":
                time.sleep(1000)
            if self.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "nan":
                self.obs[0] = np.nan
            if self.fault == "huge":
                reward = 3e38
        return self.obs, reward, False, bool(self.obs[1] == self.length), {"cost": float(self.obs[1])}


class SlowToStart(Odd):
    """In a Ray actor, its constructor and its first step each sleep for `seconds`.

    The first of all to be built there hangs instead, if `stuck` names a file that does not exist yet.
    """

    def __init__(self, seconds=0.0, stuck=None):
        super().__init__()
        self.seconds = 0 if "RAY_JOB_ID" not in os.environ else seconds
        if stuck and "RAY_JOB_ID" in os.environ:
            with contextlib.suppress(FileExistsError):
                Path(stuck).touch(exist_ok=False)
                time.sleep(1000)
        time.sleep(self.seconds)

    def step(self, action):
        if not self.total:
            time.sleep(self.seconds)
        return super().step(action)


def scaled_bits(bits):
    return gymnasium.wrappers.TransformReward(gymnasium.make("distreplay/BitFlip-v0", bits=bits), lambda r: 5 * r)


class Meddling(gymnasium.Wrapper):
    """Its reward function spoils the env that it is called on."""

    spoiled = False

    def compute_reward(self, *args):
        self.spoiled = True
        return self.unwrapped.compute_reward(*args)

    def step(self, action):
        assert not self.spoiled
        return self.env.step(action)


gymnasium.register("Odd-v0", Odd, disable_env_checker=True)
gymnasium.register("SlowToStart-v0", SlowToStart, disable_env_checker=True)
gymnasium.register("ScaledBits-v0", scaled_bits)
gymnasium.register("Meddling-v0", lambda bits: Meddling(gymnasium.make("distreplay/BitFlip-v0", bits=bits)))
