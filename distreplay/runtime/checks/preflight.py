"""Checking a config against its env before a run starts, and deriving all that the actors are built from."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from distreplay.actions import ActionParts
from distreplay.agents.preprocessing.images import image_paths, picture_paths
from distreplay.agents.prior.file import read_prior
from distreplay.agents.settings import OwnAgentSettings, SequenceSettings
from distreplay.agents.summary import NetworkSummary, summarize
from distreplay.checkpoint.folder import RunFolder
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config
from distreplay.config.sections import PrioritySettings
from distreplay.envs.action_mask import DEFAULT_KEY, WAY_OUT, find_mask, mask_paths
from distreplay.envs.build import EnvFactory
from distreplay.envs.rendering import can_render
from distreplay.envs.still import StillFactory
from distreplay.envs.wrappers import stacked_keys
from distreplay.errors import InputError
from distreplay.imports import look_in, require_extra
from distreplay.loops.env_runner import EnvRunner, trial_runner
from distreplay.loops.messages import MEMORY_FIELD, AgentPlan, RewardPlan
from distreplay.replay.options import Derived, Hindsight, Masks, SequenceSpec
from distreplay.replay.plan import BufferPlan, disk_folder
from distreplay.replay.spec import Spec
from distreplay.replay.storage.relabel import Relabeller
from distreplay.rewards.model import read_model
from distreplay.runtime.checks import without_steps
from distreplay.runtime.checks.goals import build_hindsight, check_steps
from distreplay.runtime.checks.no_effect import warn_of_no_effect
from distreplay.runtime.checks.trial_steps import check_success, check_tracked, frame_bytes, info_columns
from distreplay.runtime.fine_tuning import FirstWeights, first_weights
from distreplay.spaces import ActionMask, Space


@dataclass(frozen=True)
class Setup:
    config: Config
    factory: EnvFactory
    agent: AgentPlan
    replay: BufferPlan
    network: NetworkSummary
    reward: RewardPlan | None
    first_weights: FirstWeights | None = None

    @property
    def records_video(self) -> bool:
        """`eval.video`, which by default is on where the agent sees a camera's images."""
        video = self.config.eval.video
        return any(not image.is_grid for image in self.network.images.values()) if video is None else video

    @property
    def may_lack_masks(self) -> bool:
        """Whether the env may give action masks in its info, where only its outside actors can find them."""
        config = self.config
        return config.outside_only and not config.env.spaces and _looks_for_masks(config, self.agent.action)

    def seed(self, role: str, life: int = 0) -> np.random.SeedSequence:
        return role_seed(self.config.run.seed, role, life)

    @cached_property
    def about_agent(self) -> dict[str, Any]:
        """The metadata that a weights file needs to rebuild its agent: the settings and the spaces."""
        settings = yaml.safe_load(dump(self.config))["agent"]
        about = {"agent": settings, "obs": self.agent.obs.tree, "action": self.agent.action.tree}
        mask = self.agent.action.mask
        return about | ({"action_mask": asdict(mask)} if mask else {})


def role_seed(seed: int, role: str, life: int = 0) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(("worker", "learner", "evaluator", "shard").index(role), life))


def prepare(config: Config, resumed: RunFolder | None = None) -> Setup:
    """Check the config and return its setup. A `resumed` run reads its own copies of the prior and reward model."""
    earlier = read_config(Config, resumed.config) if resumed else None
    if earlier and config.env.action_mask is None:
        config = config.with_settings(env={"action_mask": earlier.env.action_mask})
    with suppress(_HasMask):
        return _prepare(config, resumed, earlier)
    return _prepare(config.with_settings(env={"action_mask": DEFAULT_KEY}), resumed, earlier)


class _HasMask(Exception):
    """The env turned out to give action masks, so it must be built anew with them."""


def _prepare(config: Config, resumed: RunFolder | None, earlier: Config | None) -> Setup:
    """Only a run with workers takes trial steps. With outside actors alone, the env is not even reset."""
    factory, reward = env_and_reward(config, resumed.reward if resumed else None)
    if config.outside_only:
        factory = StillFactory(config.env)
    takes_steps = config.workers.count > 0
    films = bool(config.eval.video) and not config.outside_only
    if reward:
        _check_reward(config, reward)
    prior_copy = resumed.prior if resumed and resumed.prior.exists() else None
    with trial_runner(factory, films, takes_steps) as runner:
        env = runner.env
        obs = Space.of(env.observation_space).storable()
        action = Space.of(env.action_space, "action").storable()
        if reward and factory.is_team:
            raise InputError(f"A learned reward judges one agent, but {config.env.id} has several. Remove reward.")
        if not earlier and _has_mask(config, runner):
            raise _HasMask
        prior = read_prior(prior_copy or config.prior.path) if config.prior else None
        if prior:
            prior.check(action)
        hindsight = build_hindsight(config.replay.hindsight, factory, env, config.run.seed)
        aux, masks, replay = config.agent.aux_batch, config.agent.masks, config.replay
        priority = (replay.priority or PrioritySettings()).options()
        options: dict[str, Any] = {
            "priority": priority if replay.priority else None,
            "further_priorities": {aux.priority: priority} if aux and aux.priority else None,
            "n_step": replay.n_step,
            "gamma": replay.gamma,
            "reward_clip": replay.reward_clip,
            "storage": replay.storage,
            "compress": replay.compress,
            "frame_stack": stacked_keys(config.env, env),
            "extra": {"env_reward": np.float32} if reward else None,
            "masks": masks and Masks(*masks),
            "derived": Derived(config.agent.return_to_go, prior.history if prior else 0),
            "window": max(aux.window, 1) if aux else 1,
            "demo_share": config.demo_share,
        }
        plan = _plan(config, Spec.of(obs, action, **options), hindsight)
        visible = plan.spec.visible(hindsight)
        config = _with_images(config, visible, earlier)
        agent = AgentPlan(config.agent, visible, replace(action, mask=_action_mask(config, runner, visible)), prior)
        config.agent.check(agent.obs, agent.action)
        network = summarize(config.agent, agent.obs, agent.action, config.learner.batch_size)
        network.check_limits()
        if config.run.track and takes_steps:
            check_tracked(config, runner)
        if replay.info:
            options["info"] = (
                info_columns(config, runner) if takes_steps else without_steps.info_columns(config, resumed)
            )
            plan = _plan(config, Spec.of(obs, action, **options), hindsight)
        _check_lengths(config, plan, config.env.max_episode_steps or _step_limit(factory))
        memory_size = config.agent.memory_size(runner.parts)
        if config.agent.foreign_code():
            from distreplay.loops.agent_check import AgentCheck

            example = runner.reset(0) if takes_steps else without_steps.example_of(env.observation_space)
            check = AgentCheck(agent, example, plan.spec.info)
            network, memory_size = replace(network, parameters=check.run()), check.memory_size
        if config.agent.recurrence:
            plan = _with_sequences(config, plan, config.agent.recurrence, memory_size)
        for name in config.run.loggers:
            require_extra(name, name, f"run.loggers: {name}")
        if config.ingest:
            for module in ("aiohttp", "cryptography", "onnxscript", "onnxruntime"):
                require_extra(module, "ingest", "ingest.port")
        if takes_steps and (hindsight or replay.info or config.env.reward):
            check_steps(plan, runner)
        if hindsight and hindsight.shares.env:
            runner.call("in sample_goals", Relabeller(plan.layout, hindsight).env_goals, 2)
        if takes_steps and config.run.stop_metric == "success":
            check_success(runner)
        if films and not can_render(env):
            raise InputError(
                f"eval.video is on, but {factory.spec.id} cannot draw rgb_array frames here. Turn it off, or "
                "install its renderer: the video extra, and for MuJoCo without a display libosmesa6."
            )
        if plan.layout.frames and replay.compress != "none":
            measured = frame_bytes(plan, runner) if takes_steps else without_steps.frame_bytes(config, plan)
            plan = replace(plan, measured=measured)
    source = None if resumed else config.run.init_from
    first = first_weights(source, agent, config.run.init_except) if source else None
    setup = Setup(config, factory, agent, plan, network, reward, first)
    warn_of_no_effect(config, plan, network.images, setup.records_video, earlier)
    return setup


def env_and_reward(config: Config, own_copy: Path | None = None) -> tuple[EnvFactory, RewardPlan | None]:
    """Return the env factory and any learned reward. The run's `own_copy` of the model is used if it exists."""
    look_in(config.run.code)
    factory = EnvFactory(config.env)
    if config.reward is None:
        return factory, None
    if factory.is_native:
        raise InputError(
            f"A learned reward renders each env after each step, but {config.env.id} is built as one vector env. "
            "Remove reward, or use a plain env."
        )
    plan = RewardPlan(config.reward, read_model(own_copy if own_copy and own_copy.exists() else config.reward.path))
    if config.reward.kind == "subgoal":
        from distreplay.loops.labelling import SubgoalWrapping

        factory.rendered_wrapper = SubgoalWrapping(plan)
    return factory, plan


def _looks_for_masks(config: Config, action: Space) -> bool:
    """Whether `env.action_mask` is unset, and may come to mean the usual key. A user's own agent may know no masks."""
    unset = config.env.action_mask is None and config.replay.storage.get(DEFAULT_KEY) != "drop"
    own = isinstance(config.agent, OwnAgentSettings)
    return unset and not own and config.env.action_repeat == 1 and ActionParts(action).choices > 0


def _has_mask(config: Config, runner: EnvRunner) -> bool:
    if not _looks_for_masks(config, runner.parts.space):
        return False
    if mask_paths(Space.of(runner.env.observation_space), DEFAULT_KEY):
        return True
    if config.outside_only:
        return False
    runner.reset(0)
    return runner.mask is not None


def _action_mask(config: Config, runner: EnvRunner, visible: Space) -> ActionMask | None:
    if not (key := config.env.action_mask):
        return None
    mask = find_mask(runner.env, key, stacked_keys(config.env, runner.env))
    if config.workers.count:
        runner.reset(0)  # which fails if the mask is missing
    if not mask.widths.keys() <= visible.leaves.keys():
        raise InputError(f"The action mask {key!r} is dropped or internal, but targets need it. Keep it. {WAY_OUT}")
    return mask


def _with_sequences(config: Config, plan: BufferPlan, settings: SequenceSettings, memory_size: int) -> BufferPlan:
    if plan.spec.reward_clip and plan.spec.reward_clip.on == "sum" and plan.spec.n_step > 1:
        raise InputError("replay.reward_clip.on is sum, but a recurrent agent draws single steps. Set it to step.")
    stored = {MEMORY_FIELD: ((memory_size,), "float32")} if settings.stored_state else {}
    sequences = SequenceSpec(settings.length, settings.burn_in, settings.stride, MEMORY_FIELD if stored else None)
    spec = replace(plan.spec, extra=plan.spec.extra | stored, sequences=sequences)
    if (needed := 2 * (spec.history + spec.lookahead + sequences.every + 1)) > plan.shard_capacity:
        raise InputError(
            f"agent.sequences needs shards of at least {needed:,} observations, but each holds "
            f"{plan.shard_capacity:,}. Raise replay.capacity."
        )
    return _plan(config, spec, plan.hindsight)


def _with_images(config: Config, obs: Space, earlier: Config | None) -> Config:
    """Resolve an unset `agent.images`, so that saved weights say which leaves have an encoder.

    A resumed run keeps the images of its `earlier` config, and with them its network. A user's encoder gets only
    the standard images, and a stack of vectors is no grid.
    """
    if config.agent.images is not None or isinstance(config.agent, OwnAgentSettings) or config.agent.encoder.name:
        return config
    if earlier:
        return config.with_settings(agent={"images": earlier.agent.images})
    pictures, least_axes = picture_paths(obs), 2 + (config.env.frame_stack > 1)
    paths = tuple(path for path in image_paths(obs) if path in pictures or len(obs.leaves[path].shape) >= least_axes)
    return config if paths == pictures else config.with_settings(agent={"images": paths})


def _check_reward(config: Config, plan: RewardPlan) -> None:
    from distreplay.rewards.labeller import Labeller

    with EnvFactory(config.env)(render=True) as env:
        if not can_render(env):
            raise InputError(
                f"The learned reward needs frames, but {config.env.id} cannot render rgb_array here. Give the env that "
                "render mode, or install its renderer: the video extra, and for MuJoCo without a display libosmesa6."
            )
    Labeller(replace(plan.settings, device="cpu") if config.runtime.address else plan.settings, plan.model)


def _plan(config: Config, spec: Spec, hindsight: Hindsight | None) -> BufferPlan:
    try:
        return BufferPlan(
            spec, hindsight, config.replay.capacity, config.replay.shards, disk_folder(config.replay.disk)
        )
    except InputError as error:
        raise InputError(f"replay: {error}") from None


def _step_limit(factory: EnvFactory) -> int | None:
    limit = factory.spec.max_episode_steps
    return None if limit is None or factory.settings.atari else -(-limit // factory.settings.action_repeat)


def _check_lengths(config: Config, plan: BufferPlan, limit: int | None) -> None:
    window, option = plan.spec.window, plan.spec.needs_whole(plan.hindsight)
    if limit is not None and window > limit:
        raise InputError(
            f"agent.window is {window}, but an episode of {config.env.id} has at most {limit} steps. Lower it."
        )
    if window + plan.spec.history >= plan.shard_capacity:
        raise InputError(
            f"agent.window is {window}, but a shard holds {plan.shard_capacity} observations. Raise replay.capacity."
        )
    if option and limit is not None and limit >= plan.shard_capacity and not config.offline:
        raise InputError(
            f"An episode of {limit:,} steps takes {limit + 1:,} observations, but each shard holds "
            f"{plan.shard_capacity:,}, and {option} needs whole episodes. Raise replay.capacity."
        )
