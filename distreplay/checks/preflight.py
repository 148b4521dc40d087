"""Checking a config against its env before a run starts, and deriving all that the actors are built from."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from distreplay.agents.batch_specs import SequenceSettings
from distreplay.agents.plan import AgentPlan
from distreplay.agents.preprocessing.images import image_paths, picture_paths
from distreplay.agents.prior.file import Prior, read_prior
from distreplay.agents.settings import OwnAgentSettings
from distreplay.agents.summary import NetworkSummary, summarize
from distreplay.checkpoint.folder import RunFolder
from distreplay.checks import without_steps
from distreplay.checks.critic_only import refuse_leak_by_subgoals, with_critic_only
from distreplay.checks.evaluated_env import at_eval_levels, eval_levels, is_built_apart, open_apart, require_same_spaces
from distreplay.checks.exclusive import Keeper, LocalKeeper, refuse_second_instance
from distreplay.checks.fine_tuning import FirstWeights, first_weights, pretrained_only
from distreplay.checks.goal_schedule import check_goal_schedule
from distreplay.checks.goals import build_hindsight, check_steps
from distreplay.checks.learned_reward import check_encoder, with_frames, with_reward_image
from distreplay.checks.no_effect import warn_of_no_effect
from distreplay.checks.running_statistics import find_running_statistics
from distreplay.checks.trial import Trial, open_trial
from distreplay.checks.trial_steps import check_success, check_tracked, frame_bytes, info_columns
from distreplay.config.lag import all_envs, lag
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config
from distreplay.config.sections import PrioritySettings
from distreplay.core.action_masks import WAY_OUT
from distreplay.core.actions import ActionParts
from distreplay.core.actor import MEMORY_FIELD
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import look_in, require_extra
from distreplay.core.spaces import Space
from distreplay.envs.action_mask import DEFAULT_KEY
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription, may_have_masks
from distreplay.envs.rendering import why_no_frames
from distreplay.envs.schedule import last_levels, ramps_of
from distreplay.envs.settings import EnvSettings
from distreplay.envs.still import StillFactory
from distreplay.learning.buffer_options import buffer_options
from distreplay.recording.piece_length import check_capacity, piece_length
from distreplay.recording.subgoals import WithSubgoals
from distreplay.replay.options import Hindsight, SequenceSpec
from distreplay.replay.plan import BufferPlan, disk_folder
from distreplay.replay.spec import Spec
from distreplay.replay.storage.relabel import Relabeller
from distreplay.rewards.model import read_model
from distreplay.rewards.plan import RewardPlan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    config: Config
    env: EnvDescription
    eval_env: EnvDescription
    agent: AgentPlan
    replay: BufferPlan
    network: NetworkSummary
    reward: RewardPlan | None
    first_weights: FirstWeights | None = None

    @property
    def factory(self) -> EnvFactory:
        return self.env.factory

    @property
    def records_video(self) -> bool:
        """`eval.video`, which by default is on where the agent sees a camera's images."""
        video = self.config.eval.video
        return any(not image.is_grid for image in self.network.images.values()) if video is None else video

    @property
    def may_lack_masks(self) -> bool:
        """Whether the env may give action masks in its info, where only its outside actors can find them."""
        config = self.config
        unknown = config.outside_only and not config.env.spaces
        return unknown and _takes_masks(config) and may_have_masks(self.factory, self.env.action)

    @cached_property
    def piece_steps(self) -> int | None:
        """The steps after which a worker cuts an episode. None: episodes stay whole."""
        config = self.config
        return piece_length(
            self.replay,
            envs=all_envs(config, self.env.team_size),
            lag=lag(config, self.env.team_size),
            min_size=config.replay.min_size,
            most=config.workers.piece_steps,
        )

    def seed(self, role: str, life: int = 0) -> np.random.SeedSequence:
        return role_seed(self.config.run.seed, role, life)

    @cached_property
    def about_agent(self) -> dict[str, Any]:
        """The metadata that a weights file needs to rebuild its agent: the settings and the spaces."""
        settings = yaml.safe_load(dump(self.config))["agent"]
        about = {"agent": settings, "obs": self.agent.obs.tree, "action": self.agent.action.tree}
        action_mask = self.agent.action.action_mask
        return about | ({"action_mask": asdict(action_mask)} if action_mask else {})


Derive = Callable[[EnvDescription, Trial | None], Setup]


def role_seed(seed: int, role: str, life: int = 0) -> np.random.SeedSequence:
    roles = "worker", "learner", "evaluator", "shard", "fresh", "eval command"
    return np.random.SeedSequence(seed, spawn_key=(roles.index(role), life))


def prepare(config: Config, resumed: RunFolder | None = None, keeper: Keeper | None = None) -> Setup:
    """Check the config and return its setup. A `resumed` run reads its own copies of the prior and reward model.

    An exclusive env is built in the `keeper`, and stays there for the run. With none, it is closed again.
    """
    earlier = read_config(Config, resumed.config) if resumed else None
    if earlier and config.env.action_mask is None:
        config = config.with_settings(env={"action_mask": earlier.env.action_mask})
    look_in(config.run.code)
    kind = StillFactory if config.outside_only else EnvFactory  # the env of outside actors may be hardware
    if config.env.is_exclusive:
        refuse_second_instance(config, kind(config.env))
    reward = _read_reward(config, resumed.reward if resumed else None)
    if reward:
        check_encoder(config, reward)
        config = with_reward_image(config, kind(config.env), earlier)
        reward = replace(reward, settings=config.reward or reward.settings)
    factory = kind(config.env, _subgoals(reward))
    _require_extras(config)
    derive = partial(_derive, config, reward=reward, resumed=resumed, earlier=earlier)
    if config.env.is_exclusive:
        setup = _with_only_instance(config, factory, derive, earlier, keeper)
    else:
        setup = _with_trials(config, factory, derive, earlier)
    if not resumed and config.run.init_from:
        weights = first_weights(config.run.init_from, setup.agent, config.run.init_except, config.named_keys)
        setup = replace(setup, first_weights=weights)
    elif not resumed and config.agent.pretrained:
        setup = replace(setup, first_weights=pretrained_only(setup.agent))
    warn_of_no_effect(setup.config, setup.replay, setup.network.images, setup.records_video, earlier)
    return setup


def _with_only_instance(
    config: Config, factory: EnvFactory, derive: Derive, earlier: Config | None, keeper: Keeper | None
) -> Setup:
    with closing(LocalKeeper()) as for_now:
        found = (keeper or for_now).inspect(config, factory, not earlier and _takes_masks(config))
    _refuse_running_statistics(config, found.running_statistics, earlier)
    setup = _with_frame_bytes(derive(found.description, None), None)
    return replace(setup, eval_env=at_eval_levels(setup.config, setup.env))


def _with_trials(config: Config, factory: EnvFactory, derive: Derive, earlier: Config | None) -> Setup:
    takes_steps = config.takes_trial_steps
    films = bool(config.eval.video) and not config.outside_only
    with open_trial(
        factory,
        render=films,
        steps=takes_steps,
        resets=not config.outside_only,
        find_masks=not earlier and _takes_masks(config),
    ) as trial:
        _refuse_running_statistics(config, find_running_statistics(trial.description, trial.envs, takes_steps), earlier)
        setup = derive(trial.description, trial if takes_steps else None)
        _try(setup, trial)
        setup = _with_frame_bytes(setup, trial if takes_steps else None)
        is_apart = is_built_apart(setup.config)
        if not is_apart:
            with eval_levels(setup.config, trial) as evaluated:
                setup = _with_eval_env(setup, evaluated, films)
    if is_apart:
        with open_apart(setup.config, setup.env, render=films, steps=takes_steps) as evaluated:
            require_same_spaces(setup.env, evaluated.description)
            problem = find_running_statistics(evaluated.description, evaluated.envs, takes_steps)
            _refuse_running_statistics(config, problem, None)
            setup = _with_eval_env(setup, evaluated, films)
    return setup


def _refuse_running_statistics(config: Config, problem: str | None, earlier: Config | None) -> None:
    """A run goes on with the wrappers that it began with, as its stored steps are theirs."""
    if problem and earlier and (earlier.env.id, earlier.env.wrappers) == (config.env.id, config.env.wrappers):
        log.warning("%s That takes a new run.", problem)
    elif problem:
        raise InputError(problem)


def _derive(
    config: Config,
    env: EnvDescription,
    trial: Trial | None,
    *,
    reward: RewardPlan | None,
    resumed: RunFolder | None,
    earlier: Config | None,
) -> Setup:
    """Build the plans of the replay and the agent from the config and the env. With no `trial`, it takes no step."""
    if config.workers.stagger and config.workers.count and not env.stagger_span:
        raise CannotCombine(
            f"workers.stagger is on, but {env.id} has no known time limit, or resets its envs by itself. Set "
            "env.max_episode_steps, give a vector env the method shorten_episodes, or remove the setting."
        )
    if reward:
        reward = with_frames(reward, env)
    config = with_critic_only(config, env, earlier)
    refuse_leak_by_subgoals(config, env)
    prior = _read_prior(config, env, resumed)
    hindsight = build_hindsight(config.replay.hindsight, env, config.run.seed)
    options = _replay_options(config, env, prior)
    obs = env.obs.storable()
    action = replace(env.action, action_mask=None).storable()
    plan = _plan(config, Spec.of(obs, action, **options), hindsight)
    visible = plan.spec.visible(hindsight)
    _require_visible_mask(env, visible)
    if env.action.action_mask and trial:
        trial.first_obs()  # which fails if the mask is missing
    config = config.with_settings(env={"action_mask": env.factory.settings.action_mask})
    config = _with_images(config, visible, earlier)

    config.agent.check(visible, env.action)
    config = _with_architectures(config, earlier)
    agent = AgentPlan(config.agent, visible, env.action, prior)
    network = summarize(config.agent, agent.obs, agent.action, config.learner.batch_size)
    network.check_limits()
    if config.replay.info:
        info = info_columns(config, trial) if trial else without_steps.info_columns(config, resumed)
        plan = _plan(config, Spec.of(obs, action, info=info, **options), hindsight)
    _check_lengths(config, plan, env.step_limit)

    memory_size = config.agent.memory_size(ActionParts(env.action))
    if config.agent.foreign_code():
        from distreplay.checks.agent_check import AgentCheck

        example = trial.first_obs() if trial else without_steps.example_of(plan.spec.stored)
        check = AgentCheck(agent, example, plan.spec.info)
        network = replace(network, parameters=check.run())
        memory_size = check.memory_size
    if config.agent.recurrence:
        plan = _with_sequences(config, plan, config.agent.recurrence, memory_size)
    setup = Setup(config, env, env, agent, plan, network, reward)
    if config.workers.count:
        check_capacity(plan, all_envs(config, env.team_size), setup.piece_steps, env.step_limit)
    return setup


def _try(setup: Setup, trial: Trial) -> None:
    """Check the plans against real steps, if the run may take any."""
    config = setup.config
    plan = setup.replay
    takes_steps = config.takes_trial_steps
    if takes_steps and config.run.track:
        check_tracked(config, trial)
    if takes_steps and (plan.hindsight or config.replay.info or config.env.reward):
        check_steps(plan, trial)
    if takes_steps and plan.hindsight and config.env.schedule:
        check_goal_schedule(plan.hindsight, trial)
        trial.envs.set_attributes(ramps_of(last_levels(config.env.schedule)))
        check_steps(plan, trial)
        trial.envs.set_attributes(ramps_of(config.env.schedule))
    if plan.hindsight and plan.hindsight.shares.env:
        trial.envs.call("in sample_goals", Relabeller(plan.layout, plan.hindsight).env_goals, 2)


def _with_frame_bytes(setup: Setup, trial: Trial | None) -> Setup:
    config = setup.config
    plan = setup.replay
    if not plan.layout.frames or config.replay.compress == "none":
        return setup
    measured = frame_bytes(plan, trial) if trial else without_steps.frame_bytes(config, plan)
    return replace(setup, replay=replace(plan, measured=measured))


def _with_eval_env(setup: Setup, trial: Trial, films: bool) -> Setup:
    """Check that the trial's env gives what evaluations need, and return the setup with it as theirs."""
    config = setup.config
    if config.workers.count and config.run.stop_metric == "success":
        check_success(trial)
    if films and (fault := why_no_frames(trial.envs.env.first)):
        raise InputError(f"eval.video is on, but {trial.description.id} {fault}")
    return replace(setup, eval_env=trial.description)


def _require_extras(config: Config) -> None:
    for name in config.run.loggers:
        require_extra(name, name, f"run.loggers: {name}")
    if config.ingest:
        for module in ("aiohttp", "cryptography", "onnxscript", "onnxruntime"):
            require_extra(module, "ingest", "ingest.port")


def _read_prior(config: Config, env: EnvDescription, resumed: RunFolder | None) -> Prior | None:
    if config.prior is None:
        return None
    prior = read_prior(resumed.prior if resumed and resumed.prior.exists() else config.prior.path)
    prior.check(env.action)
    return prior


def _replay_options(config: Config, env: EnvDescription, prior: Prior | None) -> dict[str, Any]:
    replay = config.replay
    priority = (replay.priority or PrioritySettings()).options()
    for_batches = buffer_options(
        config.agent.batch_specs,
        priority,
        hindsight=replay.hindsight is not None,
        past_actions=prior.history if prior else 0,
    )
    return {
        **for_batches,
        "priority": priority if replay.priority else None,
        "n_step": replay.n_step,
        "gamma": replay.gamma,
        "reward_clip": replay.reward_clip,
        "storage": replay.storage,
        "compress": replay.compress,
        "frame_stack": env.stacks,
        "extra": {"env_reward": np.float32} if config.reward else None,
        "demo_share": config.demo_share,
    }


def policy_factory(config: Config, env: EnvSettings, own_copy: Path | None = None) -> EnvFactory:
    """Return the factory of an env as a run's policy sees it, with the run's `own_copy` of any learned reward."""
    look_in(config.run.code)
    return EnvFactory(env, _subgoals(_read_reward(config, own_copy)))


def _read_reward(config: Config, own_copy: Path | None) -> RewardPlan | None:
    if config.reward is None:
        return None
    return RewardPlan(config.reward, read_model(own_copy if own_copy and own_copy.exists() else config.reward.path))


def _subgoals(reward: RewardPlan | None) -> WithSubgoals | None:
    return WithSubgoals(reward) if reward and reward.settings.kind == "subgoal" else None


def _takes_masks(config: Config) -> bool:
    """Whether masks that the config does not name would be followed. A user's own agent may know none."""
    return config.replay.storage.get(DEFAULT_KEY) != "drop" and not isinstance(config.agent, OwnAgentSettings)


def _require_visible_mask(env: EnvDescription, visible: Space) -> None:
    action_mask = env.action.action_mask
    if action_mask and not action_mask.widths.keys() <= visible.leaves.keys():
        raise CannotCombine(
            f"The action mask {action_mask.key!r} is dropped or internal, but targets need it. Keep it. {WAY_OUT}"
        )


def _with_sequences(config: Config, plan: BufferPlan, settings: SequenceSettings, memory_size: int) -> BufferPlan:
    if plan.spec.reward_clip and plan.spec.reward_clip.on == "sum" and plan.spec.n_step > 1:
        raise CannotCombine("replay.reward_clip.on is sum, but a recurrent agent draws single steps. Set it to step.")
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

    A resumed run keeps the images of its `earlier` config, and with them its network.
    """
    if config.agent.images is not None:
        return config
    if earlier:
        return config.with_settings(agent={"images": earlier.agent.images})
    pictures = picture_paths(obs)
    least_axes = 3 if config.env.frame_stack > 1 else 2  # a stack of vectors is no grid
    paths = tuple(path for path in image_paths(obs) if path in pictures or len(obs.leaves[path].shape) >= least_axes)
    return config if paths == pictures else config.with_settings(agent={"images": paths})


def _with_architectures(config: Config, earlier: Config | None) -> Config:
    if not config.agent.pretrained:
        return config
    from distreplay.agents.pretrained import with_architectures

    return config.model_copy(update={"agent": with_architectures(config.agent, earlier.agent if earlier else None)})


def _plan(config: Config, spec: Spec, hindsight: Hindsight | None) -> BufferPlan:
    try:
        return BufferPlan(spec, hindsight, config.replay.capacity, config.shards, disk_folder(config.replay.disk))
    except InputError as error:
        raise InputError(f"replay: {error}") from None


def _check_lengths(config: Config, plan: BufferPlan, limit: int | None) -> None:
    window = plan.spec.window
    option = plan.spec.needs_whole(plan.hindsight)
    setting = "A window of agent.batches" if isinstance(config.agent, OwnAgentSettings) else "agent.window"
    if limit is not None and window > limit:
        raise InputError(
            f"{setting} is {window}, but an episode of {config.env.id} has at most {limit} steps. Lower it."
        )
    if window + plan.spec.history >= plan.shard_capacity:
        raise InputError(
            f"{setting} is {window}, but a shard holds {plan.shard_capacity} observations. Raise replay.capacity."
        )
    if option and limit is not None and limit >= plan.shard_capacity and not config.offline:
        raise InputError(
            f"An episode of {limit:,} steps takes {limit + 1:,} observations, but each shard holds "
            f"{plan.shard_capacity:,}, and {option} needs whole episodes. Raise replay.capacity."
        )
