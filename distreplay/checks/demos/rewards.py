"""Giving a dataset's episodes the rewards that the env's steps would get, or refusing them."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from distreplay.checks.demos.goals import FROM_ENV, KEEP, CannotJudge, GoalJudge, GoalSteps
from distreplay.checks.demos.own_reward import OwnRewards
from distreplay.checks.demos.recording import wrappers_change_rewards
from distreplay.checks.demos.residuals import check_residuals, has_residuals, trial_residuals
from distreplay.checks.goals import build_hindsight
from distreplay.checks.preflight import Setup
from distreplay.config.sections import HindsightSettings
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.datasets.recording import Recording
from distreplay.envs.still import StillFactory
from distreplay.replay.options import Hindsight


class RewardFit:
    """`how` is the value of `demos.reward`. `obs` is the space of the leaves that the steps come with.

    The functions of hindsight describe the final reward, after any `env.reward`. Without hindsight, a goal env's
    functions describe its own. Functions that fail on the steps, as for want of an info, judge nothing.
    """

    def __init__(self, how: str, theirs: Recording | None, ours: Recording, setup: Setup, obs: Space) -> None:
        self._setup = setup
        self._hindsight = setup.replay.hindsight
        self._stored_by = theirs.reward if theirs else None  # the `env.reward` that gave the stored rewards
        self._is_final = how == "auto" and self._stored_by == ours.reward
        self._own_rewards = OwnRewards(setup.env) if ours.reward else None
        self._from_env = how == "env"
        self._is_foreign = theirs != ours
        self._judge = _judge(setup, obs) if self._hindsight or self._from_env or self._is_foreign else None
        self._usual_residuals = None
        if self._judge and self._hindsight and self._hindsight.residual and self._is_foreign:
            self._usual_residuals = trial_residuals(setup, setup.env, self._judge, obs)
        if self._from_env and not self._judge:
            raise InputError(
                f"demos.reward is env, but {setup.env.id} has no compute_reward of achieved_goal and desired_goal, "
                "or its steps get other rewards than that gives. Compute the rewards in demos.map."
            )

    def __call__(self, steps: GoalSteps, stored: np.ndarray, terminated: bool) -> tuple[np.ndarray, bool]:
        """Return the rewards and whether they end in a termination. There are fewer if the env ends sooner."""
        if self._from_env:
            return self._computed(steps, terminated)
        reward = self._refreshed(steps, stored) if self._is_final else self._relabelled(steps, stored)
        if self._judge and self._hindsight:
            with suppress(CannotJudge):
                if self._hindsight.residual and self._is_foreign:
                    check_residuals(self._judge, steps, reward, self._usual_residuals)
                elif not (self._hindsight.recompute or self._hindsight.residual):
                    self._judge.check_rewards(steps, reward, f"{FROM_ENV}.")
        elif self._is_final and not self._stored_by:
            self._check_own(steps, stored)
        self._check_ends(steps, terminated)
        return reward, terminated

    def _refreshed(self, steps: GoalSteps, stored: np.ndarray) -> np.ndarray:
        """The `env.reward` that gave these may have been edited since. Call it, unless it needs more than the steps."""
        if self._own_rewards:
            with suppress(InputError):
                return self._own_rewards(steps.obs, steps.action, None, {}, steps.start)
        return stored

    def _relabelled(self, steps: GoalSteps, stored: np.ndarray) -> np.ndarray:
        if self._own_rewards is None:
            raise InputError(
                f"its rewards are those of env.reward={self._stored_by}, which this run lacks. Set that, or {KEEP}."
            )
        if self._stored_by:
            return self._own_rewards(steps.obs, steps.action, None, steps.info, steps.start)
        if self._judge and not self._hindsight:
            with suppress(InputError):  # the stored rewards matter only if the function reads them
                return self._own_rewards(steps.obs, steps.action, None, steps.info, steps.start)
            self._check_own(steps, stored)
        return self._own_rewards(steps.obs, steps.action, stored, steps.info, steps.start)

    def _check_own(self, steps: GoalSteps, stored: np.ndarray) -> None:
        if self._judge:
            with suppress(CannotJudge):
                self._judge.check_rewards(steps, stored, f"{FROM_ENV}, or {KEEP}.")

    def _check_ends(self, steps: GoalSteps, terminated: bool) -> None:
        if self._judge:
            count = len(steps.indices)
            at_limit = steps.start + count == self._setup.env.step_limit  # which may hide a termination
            with suppress(CannotJudge):
                self._judge.check_no_end(steps, count - (terminated or at_limit))

    def _computed(self, steps: GoalSteps, terminated: bool) -> tuple[np.ndarray, bool]:
        assert self._judge
        reward = self._judge.rewards(steps)
        if self._own_rewards and not self._hindsight:
            reward = self._own_rewards(steps.obs, steps.action, reward, steps.info, steps.start)
        ends = self._judge.terminations(steps)
        if ends is not None and ends.any():
            return reward[: ends.argmax() + 1], True
        return reward, terminated


def _judge(setup: Setup, obs: Space) -> GoalJudge | None:
    """Without hindsight, nothing holds an env to its functions. They judge only if its steps seem to be paid so."""
    config = setup.config
    options = _goal_functions(setup, obs)
    if options is None:
        return None
    judge = GoalJudge(options, obs, setup.env.action, setup.env.stacks)
    if setup.replay.hindsight:
        return judge
    if config.env.action_repeat > 1 or config.outside_only or wrappers_change_rewards(setup):
        return None
    env = replace(setup.env, factory=setup.factory.with_options(reward=None))
    return None if has_residuals(trial_residuals(setup, env, judge, obs)) else judge


def _goal_functions(setup: Setup, obs: Space) -> Hindsight | None:
    """Those of the run's hindsight; or those that it would use, if the env has them and the steps have their goals."""
    config = setup.config
    env = setup.env
    settings = config.replay.hindsight
    if settings is None:
        settings = HindsightSettings()
        has_goals = {settings.achieved_key, settings.desired_key} <= obs.leaves.keys()
        if not has_goals or config.env.is_exclusive or not env.goal_functions & {"compute_reward", "compute_rewards"}:
            return None
    if not config.workers.count:  # the env may be hardware, which no check may move
        env = replace(env, factory=StillFactory(env.factory.settings))
    return build_hindsight(settings, env, config.run.seed)
