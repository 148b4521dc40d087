"""Envs whose observations and infos have keys that other tools find hard."""

import enum
import json

import gymnasium
import numpy as np
from gymnasium import spaces

Event = enum.Enum("Event", {"GRASPED": "grasped"})
Camera = enum.StrEnum("Camera", {"WRIST": "wrist"})

HARD = ["/odom/speed", "a//b", "a/b/", "observation.images.top", "..", "../up", ".", " two words ", "x[0]", "x(0)"]
HARD += ["速度 é", "long" * 80, "long" * 80 + "er", "Case", "case", "a: b, #c", "<<", "null", "010", "$x^2$", "", 3]
INFO_KEYS = [*HARD, "step", "_step", "env_steps", Event.GRASPED]
OURS = ["action", "action_", "memory", "next_memory", "overrides", "executed", "obs", "training", "keys", "forward"]
OF_THE_GRAPH = ["cat", "view", "val_0", "batch", "inputs_0", "distreplay input 0", "agent.actor.weight0"]
OBS_KEYS = [*HARD, *OURS, *OF_THE_GRAPH, np.int64(4), Camera.WRIST, Event.GRASPED, ("arm", 0), b"raw"]


def track(keys):
    """The override that tracks these keys."""
    return "run.track=" + json.dumps([str(getattr(key, "value", key)) for key in keys], ensure_ascii=False)


class OddInfo(gymnasium.Env):
    """Each entry of its info is the position of its key."""

    def __init__(self, api_key=None):
        self.observation_space = spaces.Box(-1, 1, (2,))
        self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        info = {key: float(index) for index, key in enumerate(INFO_KEYS)}
        return self.observation_space.sample(), float(action[0]), False, False, info


class OddObs(OddInfo):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict([(key, spaces.Box(-1, 1, (1,))) for key in OBS_KEYS])


class OddVector(gymnasium.vector.VectorEnv):
    """Gives the same info as one vector env."""

    def __init__(self, num_envs, max_episode_steps=None):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP, "render_modes": []}
        self.single_observation_space = spaces.Box(-1, 1, (2,))
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.obs = np.zeros((num_envs, 2), np.float32)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, actions):
        info = {key: np.full(self.num_envs, float(index)) for index, key in enumerate(INFO_KEYS)}
        ended = np.ones(self.num_envs, bool)
        return self.obs, actions[:, 0], ended, ~ended, {"final_obs": self.obs.copy(), "final_info": info}
