"""Resuming a run of format 1 or 2. Its manifest records only a few settings, and it may hold absurd readings."""

import logging
from dataclasses import asdict

import yaml

from distreplay.checkpoint.store import Checkpoint
from distreplay.config.reader import dump, validate
from distreplay.config.schema import Config
from distreplay.core.weights import read_weights
from distreplay.replay.io.absurd import set_aside_absurd

log = logging.getLogger(__name__)


def lacks_config(last: Checkpoint) -> bool:
    return "config" not in last.manifest["identity"]


def was_offline(last: Checkpoint, before: Config) -> bool:
    """Whether the run was offline. `before` is its config, which in these formats may have been edited since."""
    return last.manifest["identity"].get("being offline", before.offline)


def set_absurd_aside(last: Checkpoint) -> bool:
    """Set aside each episode with an absurd reading, and return whether there was any. Later formats store none."""
    episodes = set_aside_absurd(last.replay) if last.manifest["version"] <= 2 else []
    for episode in episodes:
        log.warning("Episode %d is set aside with its %d steps: %s", episode.id, episode.steps, episode.cause)
    return bool(episodes)


def config_of(last: Checkpoint, stored: Config) -> Config:
    """Return the run's `stored` config.yaml, corrected by all that the checkpoint says, in case it has been edited."""
    data = yaml.safe_load(dump(stored))
    data["agent"] = read_weights(last.learner_file())[1]["agent"]
    spec = last.replay.spec
    data["replay"]["gamma"] = spec.gamma
    data["replay"]["reward_clip"] = asdict(spec.reward_clip) if spec.reward_clip else None
    for key, value in last.manifest["identity"].items():
        section, _, name = key.partition(".")
        if section in ("env", "run", "reward") and key != "env.id" and data[section]:
            data[section][name] = value
    return validate(Config, data, origin=f"checkpoint {last.folder.name}")
