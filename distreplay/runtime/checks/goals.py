"""Builds a run's hindsight from its env, and checks that the goal functions agree with that env."""

from typing import Any

import numpy as np

from distreplay.config.sections import HindsightSettings
from distreplay.envs.build import EnvFactory, EnvFunction, has_method
from distreplay.errors import InputError
from distreplay.loops.env_runner import EnvRunner, random_actions
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.episode import Episode
from distreplay.replay.options import Hindsight
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.relabel import Relabeller
from distreplay.replay.storage.rows import join
from distreplay.replay.storage.store import as_words
from distreplay.replay.writer import Recorder
from distreplay.runtime.checks.trial_steps import PROBE_STEPS


def build_hindsight(settings: HindsightSettings | None, factory: EnvFactory, env: Any, seed: int) -> Hindsight | None:
    if settings is None:
        return None

    def method(name: str) -> EnvFunction | None:
        return EnvFunction(factory, name, seed) if has_method(env, name) else None

    reward = method("compute_reward")
    rewards = None if reward else method("compute_rewards")
    if not reward and not rewards:
        raise InputError(
            f"replay.hindsight is on, but {factory.spec.id} has no goals: it has neither compute_reward nor "
            "compute_rewards. Use a goal env, or set replay.hindsight=null."
        )
    if settings.mix and settings.mix.env and not method("sample_goals"):
        raise InputError(
            f"replay.hindsight.mix.env is {settings.mix.env:g}, but {factory.spec.id} has no sample_goals(n). "
            "Add that method, or give the share to rollout or achieved."
        )
    functions: dict[str, Any] = {name: method(name) for name in ("compute_terminated", "sample_goals")}
    return Hindsight(reward, compute_rewards=rewards, **functions, **vars(settings))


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
