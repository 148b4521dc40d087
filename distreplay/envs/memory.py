"""Small tasks that cannot be solved without memory, and a wrapper that makes more."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distreplay.core.errors import InputError
from distreplay.core.validation import whole


class Cue(gymnasium.Env):
    """One of `cues` is shown at the start. `delay` steps later a flag asks for it, and that action alone is paid: 1."""

    def __init__(self, cues: int = 4, delay: int = 30) -> None:
        whole("env.kwargs.cues", cues, least=2)
        whole("env.kwargs.delay", delay)
        self.cues = int(cues)
        self.delay = delay
        self.observation_space = spaces.MultiBinary(self.cues + 1)
        self.action_space = spaces.Discrete(self.cues)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(self.cues))
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        asked = self._steps == self.delay
        self._steps = self._steps + 1
        right = bool(asked and action == self._cue)
        return self._observe(), float(right), asked, False, {"is_success": right}

    def _observe(self) -> np.ndarray:
        obs = np.zeros(self.cues + 1, np.int8)
        obs[self._cue] = self._steps == 0
        obs[-1] = self._steps == self.delay
        return obs


class BlindWalk(gymnasium.Env):
    """Walk from the middle of a grid to a goal up to `reach` cells away along each axis. Reward 0 there, else −1.

    Keep `achieved_goal` from the agent, with hindsight's `internal_keys`, and it can only count its own steps.
    """

    def __init__(self, axes: int = 3, reach: int = 4) -> None:
        whole("env.kwargs.axes", axes)
        whole("env.kwargs.reach", reach)
        self.axes = int(axes)
        self.reach = int(reach)
        place = spaces.Box(-self.reach, self.reach, (self.axes,))
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
        self.action_space = spaces.Discrete(2 * self.axes)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._place = np.zeros(self.axes, np.float32)
        self._steps = 0
        self._goal = self._place.copy()
        while not self._goal.any():
            self._goal[:] = self.np_random.integers(-self.reach, self.reach + 1, self.axes)
        return self._observe(), {"is_success": False}

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        axis, forward = divmod(int(action), 2)
        self._place[axis] = np.clip(self._place[axis] + 2 * forward - 1, -self.reach, self.reach)
        self._steps += 1
        reached = bool(self.compute_terminated(self._place, self._goal, None))
        truncated = not reached and self._steps >= self.axes * (self.reach + 1)
        return self._observe(), reached - 1.0, reached, truncated, {"is_success": reached}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return self.compute_terminated(achieved_goal, desired_goal, info).astype(np.float32) - 1

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return np.equal(achieved_goal, desired_goal).all(axis=-1)

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._place.copy(), "desired_goal": self._goal.copy()}


class KeepEntries(gymnasium.ObservationWrapper):
    """Shows only some `entries` of a vector, such as its positions without their velocities."""

    def __init__(self, env: gymnasium.Env, entries: Sequence[int]) -> None:
        super().__init__(env)
        space = env.observation_space
        self._entries = list(entries)
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise InputError(f"KeepEntries needs an observation that is one vector, not {space}.")
        whole("entries", *self._entries, least=0, most=space.shape[0] - 1)
        self.observation_space = spaces.Box(space.low[self._entries], space.high[self._entries], dtype=space.dtype.type)

    def observation(self, observation: Any) -> np.ndarray:
        return np.asarray(observation)[self._entries]
