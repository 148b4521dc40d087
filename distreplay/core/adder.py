"""The role that takes an env loop's steps."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from distreplay.core.steps import Steps


class Adder(Protocol):
    """Takes the steps of many envs, in the order in which each env made them.

    An episode of two steps in env 3 is these calls:

        adder.begin(np.array([3]), obs)
        adder.add(steps)  # steps.envs holds 3
        adder.add(steps)  # it holds 3 again, and `ended` is true in that row
    """

    def begin(self, envs: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
        """Begin an episode in each of `envs`, whose last has ended. `obs` has a row for every env."""

    def add(self, steps: Steps) -> None:
        """Record steps. If a value cannot be stored, it raises `BadValue` and records none."""

    def pay_late(self, reward: np.ndarray, may_get_more: np.ndarray) -> None:
        """Add to the last reward of each env's episode, which has ended. Keep back those that `may_get_more`.

        Both have a value for every env. Only a team's loop calls it, for agents that end before their game does.
        """

    def cut(self, envs: np.ndarray) -> None:
        """End any episodes that are under way in `envs`, as truncated."""
