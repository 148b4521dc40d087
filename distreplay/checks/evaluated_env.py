"""Describing the env that evaluations play in, and checking it against the one that trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from distreplay.checks.trial import Trial, open_trial
from distreplay.config.eval_env import builds_alike, unsaid_levels
from distreplay.config.schema import Config
from distreplay.core.errors import InputError
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription
from distreplay.envs.schedule import ramps_of


def is_built_apart(config: Config) -> bool:
    """Whether evaluations need an env of their own kind, and not just other levels in the one that trains."""
    return not builds_alike(config.env, config.eval_env)


def at_eval_levels(config: Config, env: EnvDescription) -> EnvDescription:
    """The env that trains, as evaluations have it unless theirs is built apart."""
    return replace(env, factory=env.factory.with_options(schedule=config.eval_env.schedule))


@contextmanager
def eval_levels(config: Config, trial: Trial) -> Iterator[Trial]:
    """Inside, the trial's env is at the levels of evaluations."""
    trial.envs.set_attributes(ramps_of(config.eval_env.schedule), section="eval.env")
    yield Trial(at_eval_levels(config, trial.description), trial.envs)
    trial.envs.set_attributes(ramps_of(config.env.schedule))


@contextmanager
def open_apart(config: Config, trained: EnvDescription, *, render: bool = False, steps: bool = True) -> Iterator[Trial]:
    """Build an env under `eval.env`.

    An attribute that `eval.env` does not name gets the schedule's last level, unless this env lacks it or is built
    with another value than the `trained` one: then an argument in `eval.env` has chosen its level.
    """
    settings = config.eval_env
    factory = EnvFactory(replace(settings, schedule=None), trained.factory.outer_layer)
    with open_trial(factory, render=render, steps=steps, find_masks=False) as trial:
        attributes = trial.envs.attributes
        levels = dict(settings.schedule or {})
        for name in unsaid_levels(config.env, config.eval.env).keys() & trained.as_built.keys():
            own, theirs = attributes.as_built(name), trained.as_built[name]
            if not attributes.has(name) or not np.array_equal(np.asarray(own), np.asarray(theirs)):
                del levels[name]
        trial.envs.set_attributes(ramps_of(levels), section="eval.env")
        yield Trial(replace(trial.description, factory=factory.with_options(schedule=levels)), trial.envs)


def require_same_spaces(trained: EnvDescription, evaluated: EnvDescription) -> None:
    for name, before, after in (
        ("observation", trained.obs, evaluated.obs),
        ("action", trained.action, evaluated.action),
    ):
        if before != after:
            shown = "one with other bounds, masks or layout" if str(before) == str(after) else after
            raise InputError(
                f"eval.env changes the {name} from {before} to {shown}, but one policy must play in both envs. "
                "Keep the spaces as they are."
            )
