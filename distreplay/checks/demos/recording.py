"""Refusing a dataset that was recorded under `env` settings which give its steps another meaning."""

import inspect
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import gymnasium
from gymnasium.vector import VectorRewardWrapper

from distreplay.checks.preflight import Setup
from distreplay.checks.trial import WHERE, Trial
from distreplay.checks.trial_steps import PROBE_STEPS
from distreplay.core.imports import import_path
from distreplay.datasets.dataset import Dataset
from distreplay.datasets.recording import NamedWrapper, Recording
from distreplay.envs.checked import layers
from distreplay.envs.settings import as_plugin

REWARD_WRAPPERS = (gymnasium.RewardWrapper, VectorRewardWrapper)
WAY_OUT = (
    "Record it under this config. Or, if its steps are as this env's would be, or your function in demos.map makes "
    "them so, set demos.same_task=true."
)


def other_task(dataset: Dataset, ours: Recording, setup: Setup) -> str | None:
    """Say why the dataset's steps may not mean what the env's do. Another `env.id` or `env.kwargs` is no reason."""
    theirs = dataset.recording
    if theirs is None:
        return _unknown(dataset.wrappers, setup)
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
    if _reward_wrappers(setup):
        return True
    if not setup.config.takes_trial_steps or not setup.env.may_hide_scores or setup.env.is_team:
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


def _reward_wrappers(setup: Setup) -> list[NamedWrapper]:
    """The `RewardWrapper`s of a plain env, also inside a factory. The env is built, and neither reset nor stepped."""
    if not setup.env.has_wrappers or setup.env.only:
        return []
    with closing(setup.env.open(WHERE, 1)) as envs:
        found = [layer for layer in layers(envs.env.first) if isinstance(layer, gymnasium.RewardWrapper)]
    return [(type(layer).__name__, getattr(layer, "_saved_kwargs", None)) for layer in found]


def _unknown(recorded: Sequence[NamedWrapper], setup: Setup) -> str | None:
    if setup.config.outside_only:  # its own steps are as the actors send them, too
        return None
    if (repeat := setup.config.env.action_repeat) > 1:
        return f"does not say whether its steps are {repeat} of the env's, as env.action_repeat makes them. {WAY_OUT}"
    if theirs := [(name, args) for name, args in recorded if "Reward" in name or name == "NormalizeObservation"]:
        if theirs == _reward_wrappers(setup) and all(args is not None for _, args in theirs):
            return None
        names = ", ".join(name for name, _ in theirs)
        return f"was recorded under {names}, which this env lacks, or may have with other arguments. {WAY_OUT}"
    if wrappers_change_rewards(setup):
        return f"does not say whether its rewards went through the wrappers that change the env's. {WAY_OUT}"
    return None


def _shown(value: object) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, list) else str(value).lower()
