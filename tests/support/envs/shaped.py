"""An env whose spaces are chosen by name."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

PAIR = Box(-1, 1, (2,))
SPACES = {
    "pair": PAIR,
    "wide": Box(-2, 2, (2,)),
    "double": Box(-1, 1, (2,), np.float64),
    "open": Box(-np.inf, np.inf, (2,), np.float64),
    "three": Discrete(3),
    "three_from_one": Discrete(3, start=1),
    "four": Discrete(4),
    "ab": Dict([("a", PAIR), ("b", PAIR)]),
    "ba": Dict([("b", PAIR), ("a", PAIR)]),
    "ac": Dict([("a", PAIR), ("c", PAIR)]),
    "privileged": Dict([("privileged_state", PAIR), ("state", PAIR)]),
    "groups": Dict([("critic", Dict([("a", PAIR), ("b", PAIR)])), ("policy", PAIR)]),
    "state": Dict([("state", PAIR)]),
    "truth": Dict([("state", PAIR), ("truth", PAIR)]),
    "bytes": Box(0, 255, (8, 8, 3), np.uint8),
    "floats": Box(0, 1, (8, 8, 3)),
    "floats_255": Box(0, 255, (8, 8, 3)),
    "codes": Box(0, 5, (5, 5, 2), np.int64),
    "more_codes": Box(0, 9, (5, 5, 2), np.int64),
}


class Shaped(gymnasium.Env):
    """Five steps of random observations, times `stray`. The reward and `info["step"]` count the steps."""

    def __init__(self, obs="pair", action="pair", stray=None):
        self.observation_space = SPACES[obs]
        self.action_space = SPACES[action]
        self.stray = stray

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(self.steps), False, self.steps == 5, {"step": self.steps}

    def observe(self):
        obs = self.observation_space.sample()
        return obs * self.stray if self.stray else obs
