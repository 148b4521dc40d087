"""Loading and checking a run's learned reward, and building the env factory that goes with it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from distreplay.config.schema import Config
from distreplay.envs.build import EnvFactory, can_render
from distreplay.errors import InputError
from distreplay.imports import look_in
from distreplay.loops.messages import RewardPlan
from distreplay.rewards.model import read_model


def env_and_reward(config: Config, own_copy: Path | None = None) -> tuple[EnvFactory, RewardPlan | None]:
    """Return the env factory and any learned reward. The run's `own_copy` of the model is used if it exists."""
    look_in(config.run.code)
    factory = EnvFactory(config.env)
    if config.reward is None:
        return factory, None
    plan = RewardPlan(config.reward, read_model(own_copy if own_copy and own_copy.exists() else config.reward.path))
    if config.reward.kind == "subgoal":
        from distreplay.loops.labelling import SubgoalWrapping

        factory.rendered_wrapper = SubgoalWrapping(plan)
    return factory, plan


def check_reward(config: Config, plan: RewardPlan) -> None:
    from distreplay.rewards.labeller import Labeller

    with EnvFactory(config.env)(render=True) as env:
        if not can_render(env):
            raise InputError(
                f"The learned reward needs frames, but {config.env.id} cannot render rgb_array here. Give the env that "
                "render mode, or install its renderer: the video extra, and for MuJoCo without a display libosmesa6."
            )
    Labeller(replace(plan.settings, device="cpu") if config.runtime.address else plan.settings, plan.model)
