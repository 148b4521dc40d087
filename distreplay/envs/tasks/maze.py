"""A hard-exploration task: Gymnasium-Robotics' medium PointMaze from one corner to the far side."""

import os
from typing import Any

import numpy as np

from distreplay.envs.registry import load_module

load_module("gymnasium_robotics", "distreplay/Maze-v0")  # quietly, and with advice if it is missing

from gymnasium_robotics.envs.maze.maps import MEDIUM_MAZE  # noqa: E402
from gymnasium_robotics.envs.maze.point_maze import PointMazeEnv  # noqa: E402

START, GOAL = (1, 1), (5, 6)  # (row, column)
RADIUS = 0.45


class Maze(PointMazeEnv):
    """A reward of 1 at the goal, which ends the episode. `random_cells` picks both ends anew each time."""

    def __init__(self, random_cells: bool = False, render_mode: str | None = None) -> None:
        super().__init__(MEDIUM_MAZE, render_mode, reward_type="sparse", continuing_task=False)
        os.unlink(self.tmp_xml_file_path)
        self._ezpickle_args, self._ezpickle_kwargs = (random_cells, render_mode), {}  # type: ignore[var-annotated]
        self._cells = None if random_cells else {"reset_cell": np.array(START), "goal_cell": np.array(GOAL)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        return super().reset(seed=seed, options=options or self._cells)

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """Whether each position `(..., 2)` is within reach of its goal."""
        return np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= RADIUS

    def sample_goals(self, n: int) -> np.ndarray:
        """Sample goals `(n, 2)` near the centres of free cells."""
        centres = self.np_random.choice(np.array(self.maze.unique_goal_locations), n)
        return centres + self.np_random.uniform(-1, 1, (n, 2)) * self.position_noise_range
