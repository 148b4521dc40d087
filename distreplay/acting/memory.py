"""Carrying a recurrent agent's memory from step to step, for each of several envs."""

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.base import Agent, Obs


class Memory:
    """Call `act`, and then `took` with the actions that were really taken. Call `clear` at each episode's start."""

    def __init__(self, agent: Agent, count: int) -> None:
        self._agent = agent
        self.rows = np.zeros((count, agent.memory_size), np.float32)  # from before each env's newest observation

    def act(self, obs: Obs, envs: np.ndarray, explore: bool) -> Tensor:
        """Return the actions of `envs`, for which `obs` has a row each."""
        action, self._after = self._agent.act_recurrent(obs, torch.from_numpy(self.rows[envs]), explore)
        return action

    def took(self, envs: np.ndarray, actions: np.ndarray) -> None:
        self.rows[envs] = self._agent.remember_action(self._after, torch.tensor(actions)).numpy()

    def clear(self, envs: np.ndarray) -> None:
        self.rows[envs] = 0
