"""Warning of settings that the user chose, but that do not apply. Each setting's type says when it does."""

import inspect
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from distreplay.agents.preprocessing.images import Image
from distreplay.agents.settings import OwnAgentSettings
from distreplay.config.schema import Config
from distreplay.core.actions import ActionParts
from distreplay.core.applies import Needs, Unless
from distreplay.replay.plan import BufferPlan

log = logging.getLogger(__name__)


def warn_of_no_effect(
    config: Config, replay: BufferPlan, images: dict[str, Image], video: bool, earlier: Config | None
) -> None:
    """Warn of the chosen settings that have no effect, once for each cause. `earlier` is a resumed run's config."""
    has = _what_the_run_has(config, replay, video) | _what_the_agent_has(config, replay, images)
    own_agent = isinstance(config.agent, OwnAgentSettings)
    if own_agent and config.learner.precision == "bfloat16":
        log.warning("learner.precision holds only for the networks that come from distreplay.agents.parts.")
    idle = defaultdict(list)
    for key in _chosen_settings(config, earlier):
        if own_agent and key.startswith(("agent.", "learner.precision")):  # it may read any of its settings
            continue
        if reason := next(_reasons(config, key, has), None):
            idle[reason].append(key)
    for reason, keys in idle.items():
        log.warning("%s %s no effect, as %s.", ", ".join(keys), "have" if keys[1:] else "has", reason)


def marks_of(section: type, name: str) -> Iterator[Needs | Unless]:
    """Yield the marks of a setting. They hold in a subclass too that declares it again."""
    for base in reversed(section.__mro__):
        yield from getattr(inspect.get_annotations(base).get(name), "__metadata__", ())


def _reasons(config: Config, key: str, has: dict[Needs, Any]) -> Iterator[str]:
    """Yield why the setting at `key` does not apply, by the marks of the sections that it is in, and then its own."""
    section: Any = config
    prefix = ""
    for name in key.split("."):
        for mark in marks_of(type(section), name):
            if isinstance(mark, Needs):
                if not has[mark]:
                    yield mark.value
                continue
            other = prefix + mark.key if hasattr(section, mark.key.partition(".")[0]) else mark.key
            value = _lookup(config, other)
            if not mark.allows(value):
                yield f"{other} is {_in_words(value)}"
        section = getattr(section, name)
        prefix += f"{name}."


def _what_the_run_has(config: Config, replay: BufferPlan, video: bool) -> dict[Needs, Any]:
    workers = config.workers
    priority = config.replay.priority
    falls = workers.has_lone_rate
    is_an_end = workers.epsilon in (workers.epsilon_start, workers.epsilon_final)
    scoring = config.eval
    return {
        Needs.RAY: config.runtime.mode == "ray",
        Needs.WORKERS: workers.count,
        Needs.WORKER_PROCESS: workers.count > config.workers_on_learners,
        Needs.SHARD_PROCESS: replay.stores > config.stores_on_learners,
        Needs.SNAPSHOTS: not config.all_act_with_live_weights,
        Needs.NEW_STEPS: not config.offline,
        Needs.ENV_LOOP: not config.outside_only,
        Needs.FALLING_EPSILON: falls,
        Needs.CHOSEN_EPSILON: config.ingest or is_an_end or not (falls and config.agent.default_epsilon),
        Needs.PIECES: not replay.spec.needs_whole(replay.hindsight),
        Needs.FRAMES: replay.layout.frames,
        Needs.SEVERAL_STEPS: config.replay.n_step > 1 or len(config.agent.batch_specs) > 1,
        Needs.CHANGING_BETA: priority and priority.beta != priority.beta_final,
        Needs.WEIGHTS: priority and (priority.beta or priority.beta_final),
        Needs.VIDEO: video,
        Needs.SPARE_EPISODES: scoring.episodes >= min(scoring.envs, type(scoring).envs + 1),
    }


def _what_the_agent_has(config: Config, replay: BufferPlan, images: dict[str, Image]) -> dict[Needs, Any]:
    agent = config.agent
    leaves = replay.spec.visible(replay.hindsight).leaves
    parts = ActionParts(replay.spec.action)
    usual = [image for path, image in images.items() if path not in agent.encoders]
    towers = [] if agent.encoder.name else [agent.encoder.for_size(image.size) for image in usual]
    widths = [_lookup(agent, key) or () for key in ("hidden", "actor_hidden", "model_hidden", "prior.hidden")]
    deep = towers or agent.encoders or max(map(len, widths)) > 1 or agent.name == "btr" or agent.torso == "residual"
    return {
        Needs.CHOICES: parts.choices,
        Needs.CONTINUOUS: parts.continuous,
        Needs.VECTORS: any(leaf.kind == "box" and path not in images for path, leaf in leaves.items()),
        Needs.CHANNELS: any(len(leaves[path].shape) > 2 for path in images),
        Needs.CONVOLUTIONS: towers,
        Needs.LARGE_IMAGES: any(tower.kind == agent.encoder.kind for tower in towers),
        Needs.LATENT: any(tower.latent for tower in towers),
        Needs.INNER_LAYERS: deep or config.learner.precision != "bfloat16",
        Needs.BTR_TORSO: len(agent.hidden) > (2 if agent.torso == "layer_norm" else 1),
        Needs.NO_MEMORY: not agent.recurrence,
        Needs.PLAIN_UPDATE: not agent.foreign_augmentations(),
    }


def _chosen_settings(config: Config, earlier: Config | None) -> Iterator[str]:
    """Yield the key of each setting that is not at its default, nor comes from a preset or the resumed run."""
    automatic = {"epsilon": None, "epsilon_steps": None, "random_steps": None}
    unset = config.with_settings(workers=automatic).resolved()
    resolved = {f"workers.{name}": getattr(unset.workers, name) for name in automatic}
    resolved["replay.priority.beta_steps"] = config.run.env_steps

    def walk(key: str, value: Any, default: Any) -> Iterator[str]:
        if is_dataclass(value):
            for item in fields(value):
                own = item.default if item.default_factory is MISSING else item.default_factory()
                yield from walk(f"{key}.{item.name}", getattr(value, item.name), own)
            return
        inherited = key in config.preset_keys or (earlier is not None and _lookup(earlier, key) == value)
        if not inherited and value not in (default, resolved.get(key, default)):
            yield key

    for name, section in config:
        yield from walk(name, section, None)


def _lookup(section: Any, key: str) -> Any:
    """The value at a dotted key, or None if there is no such setting."""
    for name in key.split("."):
        section = getattr(section, name, None)
    return section


def _in_words(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return {None: "not set", (): "empty"}.get(value) or str(value).replace("True", "true")
