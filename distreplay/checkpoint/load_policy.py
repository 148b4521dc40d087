"""Loading a run's policy. It needs torch, but no Ray."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from distreplay.acting.policy import Policy
from distreplay.agents.algorithms.registry import AnyAgentSettings
from distreplay.agents.plan import AgentPlan
from distreplay.checkpoint.mirrored import readable
from distreplay.checkpoint.policies import read_policy
from distreplay.config.reader import read_config, validate
from distreplay.config.schema import Config
from distreplay.core.imports import look_in
from distreplay.core.snapshot import Weights
from distreplay.core.spaces import ActionMask, Space
from distreplay.core.validation import one_of


class _Saved(BaseModel):
    agent: AnyAgentSettings


def load_policy(run_dir: str | os.PathLike[str], which: str = "best") -> Policy:
    """Load a run's `best` policy by its evaluations, or the `last` that it saved. Before any, both are the last."""
    one_of("which", which, "best", "last")
    with readable(run_dir) as folder:
        look_in(read_config(Config, folder.config).run.code)
        name = os.fspath(run_dir)
        arrays, about = read_policy(folder, which, name)
    return Policy(plan_of(about, name), Weights(about["updates"], arrays), about["env_steps"])


def plan_of(about: Mapping[str, Any], name: str) -> AgentPlan:
    """Read the metadata of an agent's file, which is called `name` in errors."""
    settings = validate(_Saved, {"agent": about["agent"]}, origin=name).agent
    action_mask = ActionMask(**about["action_mask"]) if "action_mask" in about else None
    return AgentPlan(settings, Space(about["obs"]), Space(about["action"], "action", action_mask))
