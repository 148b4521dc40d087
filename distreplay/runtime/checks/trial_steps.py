"""Start-up checks that take real steps in the env."""

from typing import Any

import numpy as np

from distreplay.config.schema import Config
from distreplay.errors import InputError
from distreplay.loops.env_runner import EnvRunner, random_actions
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.episode import Episode
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.relabel import Relabeller
from distreplay.replay.storage.rows import join
from distreplay.replay.storage.store import as_words
from distreplay.replay.writer import Recorder
from distreplay.spaces import Space

PROBE_STEPS = 100


def info_columns(config: Config, runner: EnvRunner, action: Space) -> dict[str, Any]:
    runner.reset(0)
    info = runner.step(random_actions(action, 1, np.random.default_rng(0))[0])[-1]
    columns = {}
    for name in config.replay.info:
        if name not in info:
            raise InputError(f"replay.info asks for {name!r}, but the info of {config.env.id} has {list(info)}.")
        value = np.asarray(info[name])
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


def check_steps(plan: BufferPlan, runner: EnvRunner) -> None:
    """Check that real steps can be stored, and that the hindsight reward function reproduces their rewards."""
    scratch = ReplayBuffer.attach(plan, ShardClient([], plan.shards))  # it only checks and packs
    recorder, rng = Recorder(scratch, int), np.random.default_rng(0)
    episodes: list[Episode | None] = []
    for step, action in enumerate(random_actions(plan.spec.action, PROBE_STEPS, rng)):
        if not recorder.is_open:
            recorder.begin(runner.reset(step))
        episodes.append(recorder.step(action, *runner.step(action.copy()), dict.fromkeys(plan.spec.extra, 0)))
    rows, _ = join([(scratch.encode(e), {}) for e in (*episodes, recorder.end()) if e is not None])
    if plan.hindsight is None:
        return
    slots = np.flatnonzero(rows["ahead"])
    relabeller = Relabeller(plan.layout, plan.hindsight)
    try:
        computed, real = relabeller.own_rewards(as_words(rows), slots), rows["reward"][slots]
        relabeller.try_functions(as_words(rows), slots)
    except KeyError as error:
        raise InputError(
            f"replay.hindsight: a goal function of {runner.name} looked for {error}, and replay.info stores "
            f"{list(plan.spec.info)}. If that is an entry of info, add it there."
        ) from None
    coarse = bool({"float16", "uint8"} & set(plan.spec.storage.values()))
    differ = np.flatnonzero(~np.isclose(computed, real, rtol=1e-3, atol=1e-2 if coarse else 1e-5))
    if len(differ) and not plan.hindsight.recompute:
        raise InputError(
            f"replay.hindsight: {runner.name} gave a reward of {real[differ[0]]:g} for a step, but its reward "
            f"function gives {computed[differ[0]]:g}. Remove what changes the rewards (a wrapper, or "
            "env.action_repeat), list the info that the function needs in replay.info, or set "
            "replay.hindsight.recompute=true to use the function's reward for every row."
        )
