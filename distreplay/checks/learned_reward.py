"""Choosing where a learned reward's frames come from, and trying its encoder.

A run has one source for all of its steps, so that the same state earns the same whoever made the step.
"""

from contextlib import closing
from dataclasses import replace

from distreplay.checks.trial import WHERE
from distreplay.config.schema import Config
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.validation import suggestion
from distreplay.datasets.demos import Demonstrations
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription
from distreplay.envs.images import is_goal
from distreplay.envs.opening import open_envs
from distreplay.envs.rendering import why_no_frames
from distreplay.envs.stepper import Stepper
from distreplay.rewards.episodes import own_frames
from distreplay.rewards.image import ObsImage, images_in
from distreplay.rewards.plan import RewardPlan


def with_reward_image(config: Config, factory: EnvFactory, earlier: Config | None) -> Config:
    """Check `reward.image`, and set it if some steps have no rendered frames. A resumed run keeps its `earlier` one."""
    assert config.reward
    path = config.reward.image
    if path is None and earlier and earlier.reward:
        path = earlier.reward.image
    if path is None:
        with closing(open_envs(factory, WHERE, 1, rendered=int(not config.ingest))) as envs:
            env = EnvDescription.of(factory, envs)
            lack = _lack_of_frames(config, earlier, env, envs)
        if lack:
            path = _only_image(images_in(env.obs, env.stacks), lack)
    if config.ingest and config.replay.storage.get(path or "") == "drop":
        raise CannotCombine(
            f"The learned reward reads {path!r}, but outside actors send nothing that replay.storage drops. Keep it."
        )
    return config.with_settings(reward={"image": path})


def with_frames(plan: RewardPlan, env: EnvDescription) -> RewardPlan:
    """Return the plan with the leaf that `reward.image` names."""
    path = plan.settings.image
    return plan if path is None else replace(plan, image=_image(env, path))


def _image(env: EnvDescription, path: str) -> ObsImage:
    images = images_in(env.obs, env.stacks)
    if path not in images:
        found = f"Its images are {list(images)}.{suggestion(path, images)}" if images else f"It is {env.obs}."
        raise InputError(f"reward.image is {path!r}, which is no image of the observation. {found}")
    return images[path]


def check_encoder(config: Config, plan: RewardPlan) -> None:
    from distreplay.rewards.labeller import Labeller

    Labeller(replace(plan.settings, device="cpu") if config.runtime.address else plan.settings, plan.model)


def _lack_of_frames(config: Config, earlier: Config | None, env: EnvDescription, envs: Stepper) -> str | None:
    """Say why not all steps have rendered frames, and how they could. None: they have."""
    assert config.reward
    if config.ingest:
        return "outside actors send no rendered frames"
    if config.demos and not (earlier and earlier.demos):
        first = next(iter(Demonstrations(config.demos)), None)
        if first is not None and own_frames(first) is None:
            return f"{config.demos.path} has no frames of its own, as `distreplay collect --frames` records them"
    if config.offline and config.reward.kind != "subgoal":  # its env is only evaluated
        return None
    if not env.shows_last_frames:
        return f"{env.id} has same-step autoreset, so an episode's last state is gone before it can be drawn"
    if fault := why_no_frames(envs.env.first):
        cause, _, advice = fault.partition(". ")
        return f"{env.id} {cause} ({advice.rstrip('.')})" if advice else f"{env.id} {cause.rstrip('.')}"
    return None


def _only_image(images: dict[str, ObsImage], lack: str) -> str:
    paths = [path for path in images if not is_goal(path)]
    if not paths:
        raise CannotCombine(f"The learned reward needs frames, but {lack}, and the observation has no image.")
    if len(paths) > 1:
        raise InputError(
            f"The learned reward needs frames, but {lack}, and the observation has several images. Set reward.image "
            f"to one of {', '.join(paths)}."
        )
    return paths[0]
