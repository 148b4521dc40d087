"""Bit flipping, from "Hindsight Experience Replay" (Andrychowicz et al. 2017)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distreplay.core.validation import whole


class BitFlip(gymnasium.Env):
    """Flip one bit a step until the row equals the goal, in at most `bits` steps. Reward 0 there, else −1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, bits: int = 20, render_mode: str | None = None) -> None:
        whole("env.kwargs.bits", bits)
        self.bits = int(bits)
        self.render_mode = render_mode
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(self.bits) for key in keys})
        self.action_space = spaces.Discrete(self.bits)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._state, self._goal = self.sample_goals(2)
        while np.array_equal(self._state, self._goal):
            self._state, self._goal = self.sample_goals(2)
        self._steps = 0
        return self._observe(), {"is_success": False}

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        self._state[int(action)] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._state, self._goal, None))
        truncated = not reached and self._steps >= self.bits
        return self._observe(), reached - 1.0, reached, truncated, {"is_success": reached}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Goals `(..., bits)` to rewards `(...)`."""
        return self.compute_terminated(achieved_goal, desired_goal, info).astype(np.float32) - 1

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return np.equal(achieved_goal, desired_goal).all(axis=-1)

    def sample_goals(self, n: int) -> np.ndarray:
        """Uniform goals, `(n, bits)`."""
        return self.np_random.integers(0, 2, (n, self.bits), dtype=np.int8)

    def render(self) -> Any:
        """The state above the goal, with the bits that still differ in red."""
        if self.render_mode is None:
            return None
        cells = np.repeat(np.stack([self._state, self._goal])[..., None], 3, axis=2).astype(np.uint8) * 200 + 40
        cells[0, self._state != self._goal, 1:] //= 4
        return cells.repeat(8, axis=0).repeat(8, axis=1)

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "observation": self._state.copy(),
            "achieved_goal": self._state.copy(),
            "desired_goal": self._goal.copy(),
        }
