"""A trained policy, outside any run. It needs torch, but no Ray."""

import logging
import os
from typing import Any

import torch
from pydantic import BaseModel

from distreplay.agents.algorithms.registry import AnyAgentSettings
from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import readable
from distreplay.checkpoint.store import Checkpoints
from distreplay.checks import one_of
from distreplay.config.reader import read_config, validate
from distreplay.config.schema import Config
from distreplay.errors import CorruptError, InputError
from distreplay.imports import look_in
from distreplay.loops.env_runner import env_actions
from distreplay.loops.messages import AgentPlan, Weights
from distreplay.loops.tensors import TorchStream, for_acting, make_agent
from distreplay.spaces import Space
from distreplay.values import as_numbers, reshape_scalars
from distreplay.weights import read_weights

log = logging.getLogger(__name__)


class _Saved(BaseModel):
    agent: AnyAgentSettings


class Policy:
    """Maps an observation, as the run's env gives it, to the deterministic action; or a batch to a batch."""

    def __init__(self, plan: AgentPlan, weights: Weights, env_steps: int) -> None:
        self.plan, self.weights, self.env_steps = plan, weights, env_steps
        self._agent = for_acting(make_agent(plan, TorchStream(0)))
        self._agent.load_weights(weights.arrays)

    def __call__(self, obs: Any) -> Any:
        space = self.plan.obs
        flat = {path: as_numbers(space.label(path), value) for path, value in space.flatten(obs).items()}
        # One number may come with spare axes, so the largest leaf tells best whether this is a batch.
        largest = max(flat, key=lambda path: space.leaves[path].low.size)
        batch = flat[largest].shape[:1] if flat[largest].ndim > len(space.leaves[largest].shape) else ()
        tensors = {}
        for path, leaf in space.leaves.items():
            label, array = space.label(path), reshape_scalars(flat[path], leaf.shape, batch)
            if array.shape != batch + leaf.shape:
                raise InputError(f"{label} must have shape {leaf.shape}, or be a batch of those, not {array.shape}.")
            tensors[path] = torch.from_numpy(leaf.convert(label, array, batch).reshape(-1, *leaf.shape).copy())
        with torch.no_grad():
            actions = env_actions(self.plan.action, self._agent.act(tensors, False), self.weights.updates)
        return actions if batch else actions[0]


def load_policy(run_dir: str | os.PathLike[str], which: str = "best") -> Policy:
    """Load a run's `best` policy by its evaluations, or the `last` that it saved. With no best, it loads the last."""
    one_of("which", which, "best", "last")
    with readable(run_dir) as folder:
        look_in(read_config(Config, folder.config).run.code)
        return _load(folder, which, os.fspath(run_dir))


def _load(folder: RunFolder, which: str, name: str) -> Policy:
    saved = None
    if which == "best" and folder.best.exists():
        try:
            saved = read_weights(folder.best)
        except CorruptError as error:
            log.warning("%s Using the last checkpoint.", error)
    if saved is None:
        if (checkpoint := Checkpoints(folder.checkpoints).newest(with_replay=False)) is None:
            raise InputError(f"{name} has no checkpoint yet.")
        saved = read_weights(checkpoint.learner_file())
    arrays, about = saved
    settings = validate(_Saved, {"agent": about["agent"]}, origin=name).agent
    plan = AgentPlan(settings, Space(about["obs"]), Space(about["action"], "action"))
    return Policy(plan, Weights(about["updates"], arrays), about["env_steps"])
