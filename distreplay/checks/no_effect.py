"""Warning of settings that the user chose, but that the rest of the config or the env leaves with no effect."""

import logging
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, NamedTuple

from distreplay.agents.preprocessing.images import Image
from distreplay.agents.settings import OwnAgentSettings
from distreplay.config.schema import Config
from distreplay.core.actions import ActionParts
from distreplay.core.schedule import Schedule
from distreplay.replay.plan import BufferPlan

log = logging.getLogger(__name__)


class Rule(NamedTuple):
    """Where `holds` is true, the settings in `keys` do nothing."""

    holds: object
    section: str
    keys: str  # separated by spaces; a key may be a whole section
    reason: str


def warn_of_no_effect(
    config: Config, replay: BufferPlan, images: dict[str, Image], video: bool, earlier: Config | None
) -> None:
    """Warn of the chosen settings that have no effect, once for each cause. `earlier` is a resumed run's config."""
    chosen = [key for key, value in _changed_settings(config) if not _inherited(key, value, config, earlier)]
    for rule in (*_agent_rules(config, replay, images), *_data_rules(config, replay), *_process_rules(config, video)):
        starts = tuple(f"{rule.section}.{key}." for key in rule.keys.split())
        if rule.holds and (idle := [key for key in chosen if f"{key}.".startswith(starts)]):
            log.warning("%s %s no effect, as %s.", ", ".join(idle), "have" if idle[1:] else "has", rule.reason)
            chosen = [key for key in chosen if key not in idle]


def _agent_rules(config: Config, replay: BufferPlan, images: dict[str, Image]) -> list[Rule]:
    agent, leaves = config.agent, replay.spec.visible(replay.hindsight).leaves
    bfloat16 = config.learner.precision == "bfloat16"
    if isinstance(agent, OwnAgentSettings):  # it may read any of its settings
        if bfloat16:
            log.warning("learner.precision holds only for the networks that come from distreplay.agents.parts.")
        return []

    def is_set(key: str, value: float) -> bool:
        return _lookup(agent, key) == value

    parts = ActionParts(replay.spec.action)
    convolutions = "kind channels kernels strides latent layer_norm"
    has_channels = any(len(leaves[path].shape) > 2 for path in images)
    has_vectors = any(leaf.kind == "box" and path not in images for path, leaf in leaves.items())
    has_inner = (images and not agent.encoder.name) or any(
        len(_lookup(agent, key) or ()) > 1 for key in ("hidden", "actor_hidden", "model_hidden", "prior.hidden")
    )
    has_inner = has_inner or agent.name == "btr" or agent.torso == "residual"
    bare_torso = (agent.name, agent.torso, len(agent.hidden)) == ("btr", "layer_norm", 2)
    towers = [agent.encoder.for_size(image.size) for image in images.values()]
    return [
        Rule(agent.encoder.name, "agent.encoder", convolutions, "agent.encoder.name replaces the built-in encoder"),
        Rule(not images, "agent.encoder", convolutions, "the agent reads no part of the observation as an image"),
        Rule(agent.encoder.kind == "residual", "agent.encoder", "kernels strides", "agent.encoder.kind is residual"),
        Rule(all(tower.kind != agent.encoder.kind for tower in towers), "agent.encoder", "kind", "grids are too small"),
        Rule(not any(tower.latent for tower in towers), "agent.encoder", "layer_norm", "agent.encoder.latent is null"),
        Rule(agent.name == "btr" and len(agent.hidden) == 1, "agent", "torso", "agent.hidden has only the streams"),
        Rule(bare_torso, "agent", "torso", "the last two of agent.hidden have no norm in btr"),
        Rule(agent.torso in ("mlp", "layer_norm"), "agent", "joint_actor_batch", "the torso has no batch norm"),
        Rule(not has_channels, "agent", "image_layout", "the agent reads no image with a channel axis"),
        Rule(not has_vectors, "agent", "normalize", "the observation has no Box that is read as a vector"),
        Rule(not agent.augment, "agent", "loss_views", "agent.augment is empty, so all views are the same"),
        Rule(is_set("temperature_lr", 0), "agent", "target_entropy", "agent.temperature_lr is 0"),
        Rule(not parts.choices, "agent", "choice_entropy", "the action has no discrete part"),
        Rule(not parts.continuous, "agent", "target_entropy", "the action has no continuous part"),
        Rule(is_set("target_noise", 0), "agent", "target_noise_clip", "agent.target_noise is 0"),
        Rule(is_set("target_noise_clip", 0), "agent", "target_noise", "agent.target_noise_clip is 0"),
        Rule(is_set("members", 1), "agent", "mask_rate backup_temperature ucb", "agent.members is 1"),
        Rule(is_set("prior.lr", 0), "agent.prior", "hidden", "agent.prior.lr is 0"),
        Rule(bfloat16 and not has_inner, "learner", "precision", "the network has no inner layers"),
    ]


def _data_rules(config: Config, replay: BufferPlan) -> list[Rule]:
    """The rules for how steps are collected, labelled and drawn."""
    workers, priority, hindsight = config.workers, config.replay.priority, replay.hindsight
    offline, kind = "workers.count is 0", config.reward and config.reward.kind
    collecting = "envs threads random_steps epsilon epsilon_start epsilon_final epsilon_steps first_priorities"
    schedule, envs = (
        "epsilon_start epsilon_final epsilon_steps",
        workers.count * workers.envs or int(config.outside_only),
    )
    whole, one_step = replay.spec.needs_whole(hindsight), config.replay.n_step == 1 and not config.agent.aux_batch
    no_frames = "no part of the observation is stored as a frame"
    scheduled = isinstance(workers.epsilon, Schedule)
    only_a_switch = (
        envs == 1 and not config.ingest and workers.epsilon and not scheduled and config.agent.default_epsilon
    )
    return [
        Rule(config.env.atari, "env", "grayscale", "env.atari gives grey frames"),
        Rule(config.offline, "workers", f"{collecting} piece_steps", offline),
        Rule(config.offline, "run", "track", offline),
        Rule(not config.run.init_from, "run", "init_except", "run.init_from is not set"),
        Rule(config.outside_only, "workers", "envs threads first_priorities", offline),
        Rule(config.outside_only, "agent", "noise_repeat prior", offline),
        Rule(config.outside_only, "env", "reward", "outside actors give the rewards"),
        Rule(workers.count, "ingest", "info", "the workers' env shows what its info holds"),
        Rule(config.outside_only, "eval", "workers envs max_steps video video_every", "outside actors give the scores"),
        Rule(config.demos and config.demos.share, "ingest", "demo_share", "demos.share holds for interventions too"),
        Rule(config.offline, "agent", "explore_noise ucb noise_repeat", offline),
        Rule(config.offline, "replay", "min_size", offline),
        Rule(config.offline, "learner", "updates_per_step slack publish_every", offline),
        Rule(not workers.count, "runtime.resources", "worker", offline),
        Rule(not workers.epsilon, "workers", schedule, "workers.epsilon is 0"),
        Rule(scheduled, "workers", schedule, "workers.epsilon is a schedule"),
        Rule(envs > 1, "workers", schedule, f"each of the {envs} envs has a fixed rate, which workers.epsilon sets"),
        Rule(only_a_switch, "workers", "epsilon", "a lone env goes from workers.epsilon_start to epsilon_final"),
        Rule(workers.epsilon_steps == 0, "workers", "epsilon_start", "workers.epsilon_steps is 0"),
        Rule(not priority, "workers", "first_priorities", "replay.priority is not set"),
        Rule(config.agent.recurrence, "workers", "first_priorities", "a recurrent agent's steps get the maximum"),
        Rule(whole, "workers", "piece_steps", f"{whole} needs whole episodes"),
        Rule(config.learner.updates_per_step is None, "learner", "slack", "learner.updates_per_step is null"),
        Rule(
            priority and not priority.alpha, "replay.priority", "eps normalize beta beta_final beta_steps", "alpha is 0"
        ),
        Rule(priority and priority.beta == priority.beta_final, "replay.priority", "beta_steps", "beta is beta_final"),
        Rule(priority and priority.beta == priority.beta_final == 0, "replay.priority", "normalize", "beta is 0"),
        Rule(priority and priority.beta_steps == 0, "replay.priority", "beta", "beta_steps is 0"),
        Rule(
            hindsight and not hindsight.shares.achieved, "replay.hindsight", "strategy", "no row gets an achieved goal"
        ),
        Rule(not replay.layout.frames, "replay", "compress disk", no_frames),
        Rule(one_step, "replay.reward_clip", "on", "replay.n_step is 1"),
        Rule(kind != "goal", "reward", "scale", f"reward.kind is {kind}"),
        Rule(kind != "subgoal", "reward", "subgoal_radius", f"reward.kind is {kind}"),
        Rule(kind == "subgoal", "reward", "actors device frames_per_pass", "each env labels its own subgoal steps"),
    ]


def _process_rules(config: Config, video: bool) -> list[Rule]:
    """The rules for the learner's device, the evaluator and the runtime."""
    learner, scoring, serial = config.learner, config.eval, config.runtime.mode == "serial"
    in_serial, foreign = "runtime.mode is serial", config.agent.foreign_augmentations()
    labellers = config.reward and config.reward.actors
    spare_envs = scoring.envs > scoring.episodes <= type(scoring).envs
    return [
        Rule(learner.device == "cpu", "learner", "cuda_graph", "learner.device is cpu"),
        Rule(learner.count > 1, "learner", "cuda_graph", "several learners never use a graph"),
        Rule(foreign, "learner", "cuda_graph", f"an update with {', '.join(foreign)} is never captured"),
        Rule(learner.device.startswith("cuda"), "learner", "compile", "it is for a CPU; see learner.cuda_graph"),
        Rule(learner.count > 1, "learner", "compile", "several learners never compile their update"),
        Rule(foreign, "learner", "compile", f"an update with {', '.join(foreign)} is never compiled"),
        Rule(config.agent.recurrence, "learner", "compile", "a recurrent agent's update is never compiled"),
        Rule(not video, "eval", "video_every", "no video is recorded; see eval.video"),
        Rule(spare_envs, "eval", "envs", f"eval.episodes is {scoring.episodes}"),
        Rule(serial, "runtime", "wait_for_nodes node_seconds resources", in_serial),
        Rule(serial, "run", "max_restarts", in_serial),
        Rule(serial, "replay", "max_staleness", in_serial),
        Rule(serial, "workers", "hang_seconds", in_serial),
        Rule(serial, "eval", "workers", in_serial),
        Rule(not labellers, "runtime.resources", "labeller", "reward.actors is 0"),
    ]


def _changed_settings(config: Config) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting that is not at its default, or at what that resolves to."""
    automatic = {"epsilon": None, "epsilon_steps": None, "random_steps": None}
    unset = config.with_settings(workers=automatic).resolved()
    resolved = {f"workers.{name}": getattr(unset.workers, name) for name in automatic}
    resolved["replay.priority.beta_steps"] = config.run.env_steps

    def walk(key: str, value: Any, default: Any) -> Iterator[tuple[str, Any]]:
        if is_dataclass(value):
            for item in fields(value):
                own = item.default if item.default_factory is MISSING else item.default_factory()
                yield from walk(f"{key}.{item.name}", getattr(value, item.name), own)
        elif value not in (default, resolved.get(key, default)):
            yield key, value

    for name, section in config:
        yield from walk(name, section, None)


def _inherited(key: str, value: Any, config: Config, earlier: Config | None) -> bool:
    """Whether the value comes from a preset, or from the run that is being resumed."""
    return key in config.preset_keys or (earlier is not None and _lookup(earlier, key) == value)


def _lookup(section: Any, key: str) -> Any:
    """The value at a dotted key, or None if there is no such setting."""
    for name in key.split("."):
        section = getattr(section, name, None)
    return section
