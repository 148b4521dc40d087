"""Refusing a dataset that was recorded under `env` settings which give its steps another meaning."""

import inspect

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import VectorRewardWrapper

from distreplay.config.schema import Config
from distreplay.core.imports import import_path
from distreplay.datasets.recording import Recording
from distreplay.envs.settings import as_plugin

REWARD_WRAPPERS = (
    gymnasium.RewardWrapper,
    wrappers.NormalizeReward,
    VectorRewardWrapper,
    wrappers.vector.NormalizeReward,
)
WAY_OUT = (
    "Record it under this config. Or, if its steps are as this env's would be, or your function in demos.map makes "
    "them so, set demos.same_task=true."
)


def other_task(theirs: Recording | None, ours: Recording, config: Config) -> str | None:
    """Say why the dataset's steps may not mean what the env's do. Another `env.id` or `env.kwargs` is no reason."""
    if theirs is None:
        return _unknown(config)
    for name in ("action_repeat", "atari", "wrappers"):
        before, after = getattr(theirs, name), getattr(ours, name)
        if before != after:
            return f"was recorded with env.{name}={_shown(before)}, and this run has {_shown(after)}. {WAY_OUT}"
    return None


def reward_wrappers(config: Config) -> list[str]:
    """The names of the config's wrappers whose class says that they change rewards."""
    names = [as_plugin(entry).name for entry in config.env.wrappers]
    makers = {name: import_path(name, "env.wrappers") for name in names}
    return [name for name, make in makers.items() if inspect.isclass(make) and issubclass(make, REWARD_WRAPPERS)]


def _unknown(config: Config) -> str | None:
    if config.outside_only:  # its own steps are as the actors send them, too
        return None
    if (repeat := config.env.action_repeat) > 1:
        return f"does not say whether its steps are {repeat} of the env's, as env.action_repeat makes them. {WAY_OUT}"
    if names := reward_wrappers(config):
        return f"does not say whether its rewards went through the wrapper {names[0]}, as the env's do. {WAY_OUT}"
    return None


def _shown(value: object) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, list) else str(value).lower()
