"""Start-up checks that take real steps in the env."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from distreplay.agents.plan import AgentPlan
from distreplay.collecting.env_runner import EnvRunner
from distreplay.config.schema import Config
from distreplay.core.errors import InputError, RunError
from distreplay.core.spaces import Leaf, Space
from distreplay.core.values import BadValue, as_shape, from_torch
from distreplay.envs.build import EnvFactory
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block
from distreplay.replay.vector_recorder import as_stored

PROBE_STEPS = 100
SIZE_STEPS, SIZE_SECONDS, SIZE_BYTES = 1000, 0.5, 2**25  # the trial of frames' size ends at the first of these


def info_columns(config: Config, runner: EnvRunner) -> dict[str, Any]:
    """Take a step, and return the shape and dtype of each entry of its info that `replay.info` names."""
    info = _first_info(runner)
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


def check_tracked(config: Config, runner: EnvRunner) -> None:
    """Refuse an entry of `run.track` that is no single number. One that a first step lacks may come later."""
    info = _first_info(runner)
    for name in filter(info.__contains__, config.run.track):
        try:
            as_shape(name, info[name], ())
        except BadValue:
            raise InputError(f"run.track names {name!r}, which is {info[name]!r}. A curve needs one number.") from None


def frame_bytes(plan: BufferPlan, runner: EnvRunner) -> float:
    """Take random steps, and return the bytes that one observation's frames take once they are compressed."""
    return compressed_bytes(plan, _random_observations(plan, runner))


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


def _random_observations(plan: BufferPlan, runner: EnvRunner) -> Iterator[dict[str, Any]]:
    deadline = time.monotonic() + SIZE_SECONDS
    ended = True
    for count, action in enumerate(runner.parts.random(_trial_rows(plan), np.random.default_rng(0))):
        if ended:
            runner.reset(count)
            ended = False
        else:
            ended = any(runner.step(runner.allowed(action))[2:4])
        yield plan.spec.stored.flatten(runner.obs)
        if time.monotonic() >= deadline:
            return


def check_success(runner: EnvRunner) -> None:
    """Raise InputError if a random episode reports no success flag. A very long one is left to the evaluator."""
    runner.reset(0)
    for random in runner.parts.random(10 * PROBE_STEPS, np.random.default_rng(0)):
        _, _, terminated, truncated, _ = runner.step(runner.allowed(random))
        if runner.outcome().success is not None:
            return
        if terminated or truncated:
            raise no_success(runner.name)


def check_env_fits(factory: EnvFactory, agent: AgentPlan) -> None:
    """Refuse an env that lacks what a saved policy reads, or takes other actions. Observations' bounds may differ."""
    with factory() as env:
        obs, action = Space.of(env.observation_space), Space.of(env.action_space, "action")

    def form(leaf: Leaf | None) -> Any:
        return leaf and (leaf.shape, leaf.dtype.kind == "f" or leaf.dtype, leaf.kind == "box" or str(leaf))

    if any(form(leaf) != form(obs.leaves.get(path)) for path, leaf in agent.obs.leaves.items()):
        raise InputError(f"The policy takes the observation {agent.obs}, but with these overrides the env gives {obs}.")
    if not action.matches(agent.action):
        raise InputError(
            f"The policy gives the action {agent.action}, but with these overrides the env takes {action}."
        )


def no_success(env: str) -> InputError:
    return InputError(
        f"run.stop_metric is success, but {env} gives neither info['is_success'] nor info['success']. "
        "Set run.stop_metric=return."
    )


def _first_info(runner: EnvRunner) -> dict[str, Any]:
    """The info of an episode's first step, under a random action."""
    runner.reset(0)
    return runner.step(runner.allowed(runner.parts.random(1, np.random.default_rng(0))[0]))[-1]
