"""Training from Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.variables import values_hidden
from distreplay.envs.registry import register_factory
from distreplay.runtime import launch
from distreplay.runtime.driver.reporting import Callback
from distreplay.runtime.signals import CTRL_C


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *overrides: str,
    env: Callable[..., Any] | None = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    same_task: bool = False,
) -> dict[str, Any]:
    """Train as the command does, and return the summary, with `run_dir` added.

    `config` is a YAML file, a preset's name or a dict, and each override is `key=value`. `env` builds the env from
    `env.kwargs`, in place of `env.id`. A callback gets a dict whose `event` is `metrics`, `eval` or `end`, and returns
    True to have the run save and stop. It uses this process's Ray session, if there is one.

    With `resume`, a run that `run.dir` holds goes on. `same_task` is then your word that changed `env` settings leave
    its task as it was.

    Bad input raises `ValueError`, and a failed run `RuntimeError`. Ctrl-C saves, then raises `KeyboardInterrupt`.
    """
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config must be a file, a preset's name or a dict, not a {type(config).__name__}.")
    if not all(isinstance(override, str) for override in overrides):
        raise InputError("Each override is one argument, written as text: train(config, 'run.seed=1').")
    if env is not None and not callable(env):
        raise InputError(
            f"env must be a class or function that builds an env, as each worker needs its own, not {env}."
        )
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions, not {callbacks!r}.")
    if same_task and not resume:
        raise InputError("same_task is for a resume. Pass resume=True too.")
    settings = load_config(config, [*overrides, *([f"env.id={register_factory(env)}"] if env else [])])
    summary: dict[str, Any] = {}

    def keep(event: dict[str, Any]) -> None:
        if event.pop("event") == "end":
            summary.update(event)

    name = "run" if isinstance(config, Mapping) else Path(config).stem
    with values_hidden():
        status = launch.train(settings, name, resume, callbacks=[keep, *callbacks], same_task=same_task)
    if status == CTRL_C:
        raise KeyboardInterrupt
    return summary
