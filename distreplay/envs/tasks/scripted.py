"""Policies for `distreplay collect --policy`. Each takes the env, and returns a function from obs to action."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.envs.tasks.dot import SPEED, Dot

Cell = tuple[int, int]


def random(env: Any) -> Callable[[Any], Any]:
    return lambda _obs: env.action_space.sample()


def pendulum(env: Any) -> Callable[[Any], Any]:
    """Pump energy until the pole can reach the top, then hold it there."""
    if env.observation_space.shape != (3,):
        raise InputError(f"The pendulum policy is for Pendulum-v1, not for observations of {env.observation_space}.")

    def act(obs: np.ndarray) -> np.ndarray:
        cos, sin, speed = obs
        if cos > 0.85:
            torque = -12 * np.arctan2(sin, cos) - 2.5 * speed
        else:
            torque = -(speed**2 / 2 + 15 * (cos - 1)) * (1 if speed >= 0 else -1)
        return np.clip([torque], -2, 2).astype(np.float32)

    return act


def dot(env: Any) -> Callable[[Any], Any]:
    """Glide straight to the target at a quarter of the top speed, so that a video shows the way there."""
    if not isinstance(env.unwrapped, Dot) or not env.action_space.shape:
        raise InputError("The dot policy is for distreplay/Dot-v0 with continuous actions.")

    def act(_obs: Any) -> np.ndarray:
        move = env.unwrapped.offset() / SPEED
        return move / max(4 * np.linalg.norm(move), 1)

    return act


def maze(env: Any) -> Callable[[Any], Any]:
    """Steer to the next cell of a shortest path, in any PointMaze."""
    if not hasattr(env.unwrapped, "point_env"):
        raise InputError("The maze policy is for PointMaze envs, such as distreplay/Maze-v0.")
    grid = env.unwrapped.maze

    def cell_of(position: np.ndarray) -> Cell:
        row, column = grid.cell_xy_to_rowcol(position)
        return int(row), int(column)

    @cache
    def next_cells(goal: Cell) -> dict[Cell, Cell]:
        towards = {goal: goal}
        frontier = deque([goal])
        while frontier:
            row, column = here = frontier.popleft()
            for cell in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
                if cell not in towards and grid.maze_map[cell[0]][cell[1]] != 1:
                    towards[cell] = here
                    frontier.append(cell)
        return towards

    def act(obs: dict[str, np.ndarray]) -> np.ndarray:
        position = obs["observation"][:2]
        velocity = obs["observation"][2:]
        goal = obs["desired_goal"]
        cell = next_cells(cell_of(goal)).get(cell_of(position), cell_of(goal))
        target = goal if cell == cell_of(goal) else grid.cell_rowcol_to_xy(np.array(cell))
        return np.clip(10 * (target - position) - velocity, -1, 1).astype(np.float32)

    return act
