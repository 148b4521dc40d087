"""Comparing a dataset's rewards and terminations with those that a goal env's functions give for its steps."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreplay.checks.goal_audit import ROUNDING_TRIES
from distreplay.core.errors import InputError
from distreplay.core.imports import described
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.replay.options import Hindsight
from distreplay.replay.storage.goal_functions import RowFunction, row_functions

FROM_ENV = "Set demos.reward=env to take rewards and terminations from the env's functions"
KEEP = "demos.reward=dataset to train on the stored ones"


class CannotJudge(InputError):
    """A goal function fails on the dataset's steps, as when it needs an info that they lack."""


@dataclass(frozen=True)
class GoalSteps:
    """An episode in the env's spaces, by path."""

    obs: Leaves  # T+1 rows
    action: Leaves
    info: Mapping[str, np.ndarray]
    start: int

    @property
    def indices(self) -> np.ndarray:
        return np.arange(len(next(iter(self.action.values()))))


class GoalJudge:
    """`obs` is the space of the steps that it is given, and `stacks` names its stacked leaves."""

    def __init__(self, options: Hindsight, obs: Space, action: Space, stacks: Mapping[str, int]) -> None:
        self._options = options
        self._obs = obs
        self._action = action
        self._stacks = stacks
        self._reward, self._terminated = row_functions(options)

    def rewards(self, steps: GoalSteps) -> np.ndarray:
        """Each step's reward, by the goal that the policy saw."""
        return self._call(self._reward, steps, steps.indices, earlier_goal=True)

    def terminations(self, steps: GoalSteps) -> np.ndarray | None:
        if self._terminated is None:
            return None
        return self._call(self._terminated, steps, steps.indices, earlier_goal=True) != 0

    def check_rewards(self, steps: GoalSteps, rewards: np.ndarray, way_out: str) -> None:
        if found := self._first_difference(self._reward, steps, rewards):
            step, computed = found
            raise InputError(
                f"its reward is {rewards[step]:g} at step {steps.start + step}, but the env's {self._reward.name} "
                f"gives {computed + 0:g}. {way_out}"
            )

    def check_no_end(self, steps: GoalSteps, count: int) -> None:
        """Refuse if the env would terminate at one of the first `count` steps. It may end for other reasons too."""
        if self._terminated and (found := self._first_difference(self._terminated, steps, np.zeros(count))):
            raise InputError(
                f"it is not terminated at step {steps.start + found[0]}, but the env's compute_terminated gives True. "
                f"{FROM_ENV}, which ends the episode there."
            )

    def _first_difference(self, function: RowFunction, steps: GoalSteps, real: np.ndarray) -> tuple[int, float] | None:
        """Return the first step whose `real` value the function does not give, and what it gives.

        A step that changes the goal may be judged by either. And near a threshold, rounding changes the whole value:
        so a step passes if some inputs within their rounding error give its real value, or go past it.
        """
        at = np.arange(len(real))
        computed = self._call(function, steps, at)
        at = at[~_close(computed, real)]
        at = at[~_close(self._call(function, steps, at, earlier_goal=True), real[at])]
        side = np.sign(computed - real)
        rng = np.random.default_rng(0)
        for attempt in range(ROUNDING_TRIES):
            if not len(at):
                return None
            try:
                values = self._call(function, steps, at, earlier_goal=attempt % 2 == 1, jitter=rng)
            except CannotJudge:  # the change left the function's domain
                continue
            at = at[~_close(values, real[at]) & (np.sign(values - real[at]) == side[at])]
        return (int(at[0]), float(computed[at[0]])) if len(at) else None

    def _call(
        self,
        function: RowFunction,
        steps: GoalSteps,
        at: np.ndarray,
        earlier_goal: bool = False,
        jitter: np.random.Generator | None = None,
    ) -> np.ndarray:
        if not len(at):
            return np.empty(0)
        arguments = self._arguments(steps, at, earlier_goal, jitter)
        try:
            return function(len(at), lambda: deepcopy(arguments))
        except Exception as error:
            raise CannotJudge(
                f"the env's {function.name} failed with {described(error)}. Its info has {list(steps.info)}."
            ) from None

    def _arguments(self, steps: GoalSteps, at: np.ndarray, earlier_goal: bool, jitter: Any) -> tuple:
        options = self._options

        def after(path: str) -> np.ndarray:
            return _jittered(steps.obs[path][at if earlier_goal and path in options.goal_keys else at + 1], jitter)

        if options.compute_reward is None:
            action = {path: _jittered(values[at], jitter) for path, values in steps.action.items()}
            return self._action.nest(action), self._obs.nest({path: after(path) for path in self._obs.leaves})
        keys = options.achieved_key, options.desired_key
        goals = [after(path)[:, -1] if path in self._stacks else after(path) for path in keys]
        return *goals, {name: np.asarray(values)[at] for name, values in steps.info.items()}


def _close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(abs(first - second) <= 1e-5 + 1e-3 * abs(second))


def _jittered(values: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Move each float up or down by a little over its rounding error, which is float16's if it has no more digits."""
    if rng is None or values.dtype.kind != "f":
        return values
    with np.errstate(over="ignore"):
        coarse = values.astype(np.float16)
    stored: np.ndarray = coarse if np.array_equal(coarse, values) else values.astype(np.float32)
    error = 2 * np.spacing(abs(stored)) + 1e-6 * float(abs(values).max(initial=0))
    return np.asarray(values + error * rng.choice((-1, 1), values.shape), values.dtype)
