"""Refusing a dataset that was recorded under `env` settings which give its steps another meaning."""

import inspect
import math
from contextlib import closing
from dataclasses import replace

import gymnasium
from gymnasium.vector import VectorRewardWrapper

from distreplay.checks.preflight import Setup
from distreplay.checks.trial import WHERE, Trial
from distreplay.checks.trial_steps import PROBE_STEPS
from distreplay.core.imports import import_path
from distreplay.datasets.recording import Recording
from distreplay.envs.settings import as_plugin

REWARD_WRAPPERS = (gymnasium.RewardWrapper, VectorRewardWrapper)
WAY_OUT = (
    "Record it under this config. Or, if its steps are as this env's would be, or your function in demos.map makes "
    "them so, set demos.same_task=true."
)


def other_task(theirs: Recording | None, ours: Recording, setup: Setup) -> str | None:
    """Say why the dataset's steps may not mean what the env's do. Another `env.id` or `env.kwargs` is no reason."""
    if theirs is None:
        return _unknown(setup)
    for name in ("action_repeat", "atari", "wrappers"):
        before, after = getattr(theirs, name), getattr(ours, name)
        if before != after:
            return f"was recorded with env.{name}={_shown(before)}, and this run has {_shown(after)}. {WAY_OUT}"
    return None


def wrappers_change_rewards(setup: Setup) -> bool:
    """Whether a wrapper's class says so, or, where the run may take trial steps, some random ones show it."""
    makers = [import_path(as_plugin(entry).name, "env.wrappers") for entry in setup.config.env.wrappers]
    if any(inspect.isclass(make) and issubclass(make, REWARD_WRAPPERS) for make in makers):
        return True
    if not setup.config.workers.count or not setup.env.may_hide_scores or setup.env.is_team:
        return False
    env = replace(setup.env, factory=setup.factory.with_options(reward=None))
    with closing(env.open(WHERE, 1)) as envs:
        loop = Trial(env, envs).loop()
        paid = 0.0
        for _ in range(PROBE_STEPS):
            steps = loop.step()
            if steps.ended.any():
                break
            paid += float(steps.reward.sum())
            if not math.isclose(paid, loop.scorer.outcomes(envs.games)["score"][0], rel_tol=1e-4, abs_tol=1e-6):
                return True
    return False


def _unknown(setup: Setup) -> str | None:
    if setup.config.outside_only:  # its own steps are as the actors send them, too
        return None
    if (repeat := setup.config.env.action_repeat) > 1:
        return f"does not say whether its steps are {repeat} of the env's, as env.action_repeat makes them. {WAY_OUT}"
    if wrappers_change_rewards(setup):
        return f"does not say whether its rewards went through the wrappers that change the env's. {WAY_OUT}"
    return None


def _shown(value: object) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, list) else str(value).lower()
