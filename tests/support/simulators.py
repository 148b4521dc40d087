"""Putting the stand-ins for simulators in place, and comparing a worker's steps with those of a plain loop."""

import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest

from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.values import from_torch
from distreplay.envs.simulators import isaaclab
from distreplay.envs.simulators.no_vulkan import leave_out_materials
from distreplay.envs.vector.native import Native
from tests.support.runs import settings
from tests.support.workers import collect_all

STAND_INS = Path(__file__).parent / "stand_ins"
PACKAGES = ("isaaclab", "isaaclab_tasks", "mani_skill", "sapien")


@contextmanager
def stand_ins(isaaclab_release=3):
    """Inside, this process has the stand-ins installed, and has never started one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISAACLAB_STAND_IN", str(isaaclab_release))
        patch.syspath_prepend(STAND_INS)
        patch.setattr(isaaclab, "_running", [])
        patch.setattr(isaaclab.IsaacLab, "_is_open", False)
        try:
            yield
        finally:
            leave_out_materials.cache_clear()
            for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
                del sys.modules[name]
            for name in [name for name in gymnasium.registry if name.startswith("Isaac-")]:
                del gymnasium.registry[name]


class Step(NamedTuple):
    """Observations are flat lists of all their leaves' numbers, in the order of their paths."""

    obs: list
    action: list
    reward: float
    next_obs: list
    terminated: bool

    @classmethod
    def of(cls, obs, action, reward, next_obs, terminated):
        return cls(
            numbers(obs),
            numbers(action),
            float(np.float32(from_torch(reward).item())),
            numbers(next_obs),
            bool(terminated),
        )


def numbers(value):
    if isinstance(value, dict):
        return [number for name in sorted(value) for number in numbers(value[name])]
    return np.ravel(from_torch(value)).tolist()


def row(value, index):
    return {name: row(part, index) for name, part in value.items()} if isinstance(value, dict) else value[index]


class Played(NamedTuple):
    stored: list  # of `Step`
    outcomes: np.ndarray
    seed: int  # of the envs
    actions: np.ndarray  # (steps, envs, ...), as the simulator got them
    ended: np.ndarray  # (steps, envs): whether the worker then reset that env by a mask


def setup_of(overrides):
    common = "agent.name=sac replay.n_step=1 replay.priority=null workers.random_steps=10000"
    return prepare(load_config({}, settings("unused", f"{common} {overrides}")).resolved())


def played(overrides, steps):
    """Have a worker take that many random steps in all."""
    setup = setup_of(overrides)
    seen = defaultdict(list)
    step, reset = Native.step, Native.reset

    def noted_step(env, actions, envs=None):
        seen["actions"].append(actions.copy())
        seen["ended"].append(np.zeros(env.num_envs, bool))
        return step(env, actions, envs)

    def noted_reset(env, *, seed=None, options=None):
        if options:
            seen["ended"][-1] |= options["reset_mask"]
        else:
            seen["seed"].append(seed)
        return reset(env, seed=seed, options=options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Native, "step", noted_step)
        patch.setattr(Native, "reset", noted_reset)
        batch, outcomes = collect_all(setup, steps, seconds=600)
    columns = batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount == 0
    stored = [Step.of(*(row(column, index) for column in columns)) for index in range(len(batch.reward))]
    return Played(sorted(stored), outcomes, seen["seed"][-1], np.array(seen["actions"]), np.array(seen["ended"]))


def maniskill_steps(make, play, limit):
    """The steps of a plain loop over one scene for each env, with the seed and the actions of a worker.

    An env's first episode ends where the worker ended it, as a worker staggers those.
    """
    import torch

    steps = []
    for env in range(play.actions.shape[1]):
        scene = make()
        obs = _copied(scene.reset(seed=play.seed + env)[0])
        is_first = True
        for action, was_reset in zip(play.actions[:, env], play.ended[:, env], strict=True):
            next_obs, reward, terminated, _, _ = scene.step(torch.tensor(action)[None])
            steps.append(Step.of(obs, action, reward, next_obs, terminated))
            if terminated or scene.elapsed_steps >= limit or (is_first and was_reset):
                next_obs, _ = scene.reset()
                is_first = False
            obs = _copied(next_obs)
        scene.close()
    return sorted(steps)


def _copied(obs):
    return {name: _copied(part) for name, part in obs.items()} if isinstance(obs, dict) else obs.clone()
