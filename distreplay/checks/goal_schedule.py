"""Refusing a schedule that changes what hindsight's goal functions give.

The replay calls them on an env of its own, long after a step was taken, so they cannot follow that step's level.
"""

from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from typing import Any

import numpy as np

from distreplay.checks.trial import Trial
from distreplay.core.actions import ActionParts
from distreplay.core.errors import CannotCombine
from distreplay.envs.build import EnvFunction
from distreplay.envs.schedule import last_levels, ramps_of
from distreplay.envs.vector.info import of_env
from distreplay.replay.options import Hindsight
from distreplay.replay.storage.goal_functions import RowFunction, row_functions

STEPS = 5
DISTANCES = (0.0, *np.geomspace(1e-4, 10, 200))  # to the goal, as multiples of the distance to the real one


def check_goal_schedule(options: Hindsight, trial: Trial) -> None:
    """Compare the env's own functions at the first and the last level of each ramp, on goals near and far."""
    factory = trial.description.factory
    schedule = factory.settings.schedule
    names = [one.name for one in row_functions(options) if one and isinstance(getattr(options, one.name), EnvFunction)]
    moving = {name: ramp for name, ramp in ramps_of(schedule).items() if ramp.moves}
    if not names or not moving:
        return
    calls = list(_arguments(options, trial))

    def values(levels: dict[str, Any]) -> dict[str, list[float]]:
        with closing(factory.with_options(schedule=levels).spare(0)) as env:
            functions = [RowFunction(env.get_wrapper_attr(name), name) for name in names]
            return {one.name: [one.single(deepcopy(args)) for args in calls] for one in functions}

    last = last_levels(schedule)
    at_end = values(last)
    if at_end != values(last):  # noise, which the comparison with real steps reports
        return
    for attribute, ramp in moving.items():
        for name, found in values(last | {attribute: ramp.start.tolist()}).items():
            if found != at_end[name]:
                raise CannotCombine(
                    f"env.schedule.{attribute} changes what the {name} of {trial.description.id} gives, but "
                    "replay.hindsight calls that long after a step was taken. Have the env put the level into its "
                    f"info, have {name} read it there, and store it with replay.info."
                )


def _goals(achieved: np.ndarray, desired: np.ndarray) -> list[np.ndarray]:
    """Integers stay between the two, as beyond them they may name no goal."""
    if desired.shape != achieved.shape:
        return [desired]
    if desired.ndim > 1:  # an image
        return [desired, achieved]
    way = desired.astype(float) - achieved
    if desired.dtype.kind == "f":
        return [np.asarray(achieved + distance * way, desired.dtype) for distance in DISTANCES]
    return [np.asarray(np.rint(achieved + share * way), desired.dtype) for share in np.linspace(0, 1, 50)]


def _arguments(options: Hindsight, trial: Trial) -> Iterator[tuple]:
    """Yield the arguments of the functions for some random steps, each with its goal at many distances."""
    env = trial.description
    loop = trial.loop()
    for _ in range(STEPS):
        steps = loop.step()
        if not len(steps.envs):
            continue
        leaves = {path: leaf[0].copy() for path, leaf in steps.next_obs.items()}
        if options.compute_reward:  # which gets only the newest frame
            leaves |= {path: leaves[path][-1] for path in env.stacks}
        obs = env.obs.without(env.obs.non_arrays).nest(leaves)
        action = ActionParts(env.action).for_env(steps.action[0])
        info = of_env(trial.envs.info, int(steps.envs[0]))
        achieved, desired = np.asarray(obs[options.achieved_key]), np.asarray(obs[options.desired_key])
        for goal in _goals(achieved, desired):
            yield (achieved, goal, info) if options.compute_reward else (action, {**obs, options.desired_key: goal})
