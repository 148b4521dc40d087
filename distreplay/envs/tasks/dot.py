"""Pixel tasks drawn in NumPy, small enough to learn on a CPU: steer a dot to a target that must be seen."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from distreplay.core.errors import InputError

# Positions are (down, right) in the unit square, which is 26 pixels wide in an image of 32.
SPEED = 0.125  # along each axis, so that any target is within 8 steps
SUCCESS_RADIUS = 0.15  # 3.9 pixels; discrete steps come within 0.09 of any point
_MARGIN = 3 / 32  # of the image, so that a disc at the wall is whole
_DISC_RADIUS = 3 / 32
_MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1)], np.float32)


class Dot(gymnasium.Env):
    """The dot is red and the target green. The reward is minus their distance."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        size: int | Sequence[int] = 32,
        discrete: bool = False,
        blank: bool = False,
        render_mode: str | None = None,
    ) -> None:
        shape = tuple(size) if isinstance(size, list | tuple) else (size, size)
        if len(shape) != 2 or not all(isinstance(side, int | np.integer) and side >= 8 for side in shape):
            raise InputError(f"env.kwargs.size must be a whole number from 8, or [height, width], not {size!r}.")
        for name, flag in (("discrete", discrete), ("blank", blank)):
            if flag not in (True, False):
                raise InputError(f"env.kwargs.{name} must be true or false, not {flag!r}.")
        self.render_mode = render_mode
        self._discrete = discrete
        self._blank = blank
        self._size = np.array(shape)
        self._centres = [np.arange(side, dtype=np.float32) + 0.5 for side in self._size]
        self._radius = _DISC_RADIUS * float(self._size.min())
        self.observation_space: spaces.Space = spaces.Box(0, 255, (*self._size, 3), np.uint8)
        self.action_space = spaces.Discrete(len(_MOVES)) if discrete else spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._target, self._dot = self.np_random.random((2, 2), np.float32)
        while _near(self._dot, self._target):
            self._dot = self.np_random.random(2, np.float32)
        return self._observe(), {"is_success": False}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        move = _MOVES[int(action)] if self._discrete else np.asarray(action, np.float32).clip(-1, 1)
        self._dot = (self._dot + SPEED * move).clip(0, 1)
        return self._observe(), self._reward(), False, False, {"is_success": bool(_near(self._dot, self._target))}

    def render(self) -> Any:
        return self._draw(self._dot, self._target) if self.render_mode else None

    def offset(self) -> np.ndarray:
        """The vector from the dot to the target."""
        return self._target - self._dot

    def _observe(self) -> Any:
        return self._draw(self._dot, self._target)

    def _reward(self) -> float:
        return -float(np.linalg.norm(self._dot - self._target))

    def _draw(self, *positions: np.ndarray) -> np.ndarray:
        """Draw a disc for each position, in a channel of its own. Soft edges show positions finer than a pixel."""
        image = np.zeros((*self._size, 3), np.uint8)
        for channel, position in enumerate(() if self._blank else positions):
            row, column = ((_MARGIN + position * (1 - 2 * _MARGIN)) * self._size).tolist()
            distance = np.sqrt((self._centres[0][:, None] - row) ** 2 + (self._centres[1] - column) ** 2)
            image[..., channel] = 255 * (self._radius + 0.5 - distance).clip(0, 1)
        return image


class DotGoal(Dot):
    """`Dot` with an image for a goal, and a reward of 0 near it, else −1.

    `achieved_goal` and `desired_goal` are positions, meant for `compute_reward` and not for the agent.
    `desired_image` is what `observation` would be with the dot at the goal.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.observation_space = spaces.Dict(
            {key: spaces.Box(0, 255, (*self._size, 3), np.uint8) for key in ("observation", "desired_image")}
            | {key: spaces.Box(0, 1, (2,), np.float32) for key in ("achieved_goal", "desired_goal")}
        )

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Positions `(..., 2)` to rewards `(...)`."""
        return _near(achieved_goal, desired_goal).astype(np.float32) - 1

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Always False: the dot must stay at the goal until time runs out."""
        return np.zeros(np.shape(achieved_goal)[:-1], bool)

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "observation": self._draw(self._dot),
            "desired_image": self._draw(self._target),
            "achieved_goal": self._dot.copy(),
            "desired_goal": self._target.copy(),
        }

    def _reward(self) -> float:
        return float(self.compute_reward(self._dot, self._target, None))


def _near(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.subtract(first, second), axis=-1) <= SUCCESS_RADIUS
