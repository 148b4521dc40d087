"""Compares the goal functions with a sample of real steps while a run goes on."""

import numpy as np

from distreplay.replay.plan import BufferPlan


class GoalAudit:
    def __init__(self, plan: BufferPlan, env_name: str) -> None:
        self._plan, self._env_name = plan, env_name

    def __call__(self, rows: np.ndarray) -> None:
        """Look at an episode's packed rows before they are pushed."""
