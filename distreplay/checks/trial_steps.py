"""Start-up checks that take real steps in the env."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from distreplay.agents.plan import AgentPlan
from distreplay.checks.same_policy import same_actions
from distreplay.checks.trial import Trial
from distreplay.config.schema import Config
from distreplay.core.errors import InputError, RunError
from distreplay.core.spaces import Leaf
from distreplay.core.values import BadValue, as_shape, from_torch
from distreplay.envs.description import EnvDescription
from distreplay.recording.rows import as_stored
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block

PROBE_STEPS = 100
# The trial of frames' size ends at the first of these.
SIZE_STEPS = 1000
SIZE_SECONDS = 0.5
SIZE_BYTES = 2**25


def info_columns(config: Config, trial: Trial) -> dict[str, Any]:
    """Take a step, and return the shape and dtype of each entry of its info that `replay.info` names."""
    info = trial.first_info()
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


def check_tracked(config: Config, trial: Trial) -> None:
    """Refuse an entry of `run.track` that is no single number. One that a first step lacks may come later."""
    info = trial.first_info()
    for name in filter(info.__contains__, config.run.track):
        try:
            as_shape(name, info[name], ())
        except BadValue:
            raise InputError(f"run.track names {name!r}, which is {info[name]!r}. A curve needs one number.") from None


def frame_bytes(plan: BufferPlan, trial: Trial) -> float:
    """Take random steps, and return the bytes that one observation's frames take once they are compressed."""
    return compressed_bytes(plan, _random_observations(plan, trial))


def _trial_rows(plan: BufferPlan) -> int:
    """The most observations from which the size of frames is measured."""
    return max(min(SIZE_STEPS, SIZE_BYTES // plan.layout.dtype.itemsize), 1)


def compressed_bytes(plan: BufferPlan, observations: Iterable[Mapping[str, Any]]) -> float:
    """The mean bytes that the frames of the first `_trial_rows` observations take. Each has its leaves by path."""
    layout = plan.layout
    rows = np.zeros(_trial_rows(plan), layout.dtype)
    count = 0
    # An env that fails is for the workers to report, or to outlast.
    with contextlib.suppress(RunError, InputError):
        for leaves in itertools.islice(observations, len(rows)):
            for path, value in leaves.items():
                if field := layout.frames.get(f"obs/{path}"):
                    rows[field.name][count] = as_stored(field, value[None])[0]
            count += 1
    return layout.pack(Block(rows[:count], {})).frames.size / count if count else 0.0


def _random_observations(plan: BufferPlan, trial: Trial) -> Iterator[dict[str, Any]]:
    deadline = time.monotonic() + SIZE_SECONDS
    loop = trial.loop()
    while True:
        yield {path: loop.obs[path][0] for path in plan.spec.stored.leaves}
        if time.monotonic() >= deadline:
            return
        loop.step()


def check_success(trial: Trial) -> None:
    """Raise InputError if a random episode reports no success flag. A very long one is left to the evaluator."""
    loop = trial.loop()
    for _ in range(10 * PROBE_STEPS):
        loop.step()
        if not np.isnan(loop.scorer.outcomes(trial.envs.games)["success"][0]):
            return
        if len(loop.take_finished()[0]):
            raise no_success(trial.name)


def check_env_fits(env: EnvDescription, agent: AgentPlan) -> None:
    """Refuse an env that lacks what a saved policy reads, or takes other actions. Observations' bounds may differ."""
    obs = env.obs
    action = env.action

    def form(leaf: Leaf | None) -> Any:
        return leaf and (leaf.shape, leaf.dtype.kind == "f" or leaf.dtype, leaf.kind == "box" or str(leaf))

    read = agent.actor_obs
    if any(form(leaf) != form(obs.leaves.get(path)) for path, leaf in read.leaves.items()):
        raise InputError(f"The policy takes the observation {read}, but with these overrides the env gives {obs}.")
    if not same_actions(action, agent.action):
        raise InputError(
            f"The policy gives the action {agent.action}, but with these overrides the env takes {action}."
        )


def no_success(env: str) -> InputError:
    return InputError(
        f"run.stop_metric is success, but {env} gives neither info['is_success'] nor info['success']. "
        "Set run.stop_metric=return."
    )
