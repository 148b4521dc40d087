"""A worker's side of taking turns with the evaluator on an exclusive env."""

import numpy as np

from distreplay.collecting.env_loop import EnvLoop


class Turns:
    """Says when the env can be given away, which cuts off any episodes that are under way.

    That is a *break*: an episode has just ended, and every env has played a whole one since the last evaluation. So
    one env is never cut off, and many still reach the late steps of their episodes. If episodes do not end, there is a
    break after every `most_steps` steps of each env.
    """

    def __init__(self, loop: EnvLoop, most_steps: int, rng: np.random.Generator) -> None:
        self._loop = loop
        self._most_steps = most_steps
        self._rng = rng
        self._steps = 0  # since the last break
        self._outcomes = 0
        self.at_break = True

    def take(self) -> None:
        """Begin new episodes if the evaluator has had the env. New seeds keep them from repeating that one's."""
        loop = self._loop
        if loop.envs.user is not loop:
            loop.reset(self._rng.integers(2**32, size=len(loop.envs.games)).tolist())
            self._steps = 0
            self._outcomes = 0

    def count_step(self) -> None:
        loop = self._loop
        self.at_break = False
        if loop.holds_steps:
            return
        self._steps += 1
        before, self._outcomes = self._outcomes, int(loop.outcome_counts.sum())
        if (self._outcomes > before and loop.outcome_counts.all()) or self._steps >= self._most_steps:
            self.at_break = True
            self._steps = 0
