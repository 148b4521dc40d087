"""Keeping a vector env's absurd readings from the policy, the scores and the replay."""

import numpy as np

from distreplay.core.errors import RunError
from distreplay.core.readings import AbsurdReading, ReadingLimits, find_absurd_rewards
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves, Steps

TOLERATED_SHARE = 0.25  # of an env's steps, that may be absurd for good
TOLERATED_BURST = 20  # absurd steps in a row, beyond those that one reading spoils in a frame stack


class ReadingGuard:
    """Call `observed` with each new observation of the envs, and `spoiled` after each step.

    `absurd` holds the rows whose newest observation is absurd, and `last` names the newest such reading.
    """

    def __init__(self, space: Space, rows: int, name: str, frame_stack: int) -> None:
        self._limits = ReadingLimits(space)
        self._name = name
        self._burst = TOLERATED_BURST + frame_stack
        self._level = 0.0  # rises with each absurd step, and falls with each other
        self._sound: Leaves = {}  # each row's last observation that was not absurd
        for path in self._limits.paths:
            leaf = space.leaves[path]
            self._sound[path] = np.repeat(np.clip(0, leaf.low, leaf.high).astype(leaf.dtype)[None], rows, 0)
        self._none = np.empty(0, np.int64)
        self.absurd = self._none
        self.last: str | None = None

    def observed(self, obs: Leaves) -> Leaves:
        """Return `obs` with the last sound observation in the place of each absurd one."""
        self.absurd = self._none
        if errors := self._limits.find(obs):
            self.absurd = self._rows_of(errors)
            obs = dict(obs)
            for path, sound in self._sound.items():
                obs[path] = obs[path].copy()
                obs[path][self.absurd] = sound[self.absurd]
        for path, sound in self._sound.items():
            sound[...] = obs[path]
        return obs

    def restarted(self, obs: Leaves, rows: np.ndarray) -> Leaves:
        """The same as `observed`, where only `rows` have changed. Of thousands of envs, those are a few."""
        changed = {path: obs[path].take(rows, 0) for path in self._sound}
        if len(self.absurd) or self._limits.find(changed):
            return self.observed(obs)
        for path, sound in self._sound.items():
            sound[rows] = changed[path]
        return obs

    def spoiled(self, steps: Steps) -> np.ndarray:
        """Return the envs whose step was absurd, and count them. Absurd rewards become 0."""
        spoiled = np.intersect1d(self.absurd, steps.envs) if len(self.absurd) else self.absurd
        if errors := find_absurd_rewards(steps.reward):
            unpaid = self._rows_of(errors)
            steps.reward[unpaid] = 0
            spoiled = np.union1d(spoiled, steps.envs[unpaid])
        if len(spoiled) or (self._level and len(steps.envs)):
            self.count(len(spoiled) / len(steps.envs))
        return spoiled

    def count(self, share: float) -> None:
        """Note a step or reset in which this share of the envs was absurd. Raises RunError if that goes on."""
        self._level = max(self._level + share - TOLERATED_SHARE, 0.0)
        if self._level > self._burst * (1 - TOLERATED_SHARE):
            raise RunError(f"{self.last} It gives such readings all the time.")

    def _rows_of(self, errors: list[AbsurdReading]) -> np.ndarray:
        self.last = f"{self._name}: {errors[-1]}"
        return np.unique([error.row or 0 for error in errors])
