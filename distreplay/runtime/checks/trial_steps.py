"""Start-up checks that take real steps in the env."""

from typing import Any

import numpy as np

from distreplay.config.schema import Config
from distreplay.errors import InputError
from distreplay.loops.env_runner import EnvRunner, random_actions
from distreplay.spaces import Space
from distreplay.values import from_torch

PROBE_STEPS = 100


def info_columns(config: Config, runner: EnvRunner, action: Space) -> dict[str, Any]:
    """Take a step, and return the shape and dtype of each entry of its info that `replay.info` names."""
    runner.reset(0)
    info = runner.step(random_actions(action, 1, np.random.default_rng(0))[0])[-1]
    columns = {}
    for name in config.replay.info:
        if name not in info:
            raise InputError(f"replay.info asks for {name!r}, but the info of {config.env.id} has {list(info)}.")
        value = np.asarray(from_torch(info[name]))
        if value.dtype.kind not in "biuf":
            raise InputError(f"replay.info asks for {name!r}, which is {info[name]!r}. Only numbers can be stored.")
        # A Python 0 at the first step may well be 0.5 at the next.
        columns[name] = value.shape, np.float64 if type(info[name]) is int else value.dtype
    return columns


def check_success(runner: EnvRunner, action: Space) -> None:
    """Raise InputError if a random episode reports no success flag. A very long one is left to the evaluator."""
    runner.reset(0)
    for random in random_actions(action, 10 * PROBE_STEPS, np.random.default_rng(0)):
        _, _, terminated, truncated, _ = runner.step(random)
        if runner.outcome().success is not None:
            return
        if terminated or truncated:
            raise no_success(runner.name)


def no_success(env: str) -> InputError:
    return InputError(
        f"run.stop_metric is success, but {env} gives neither info['is_success'] nor info['success']. "
        "Set run.stop_metric=return."
    )
