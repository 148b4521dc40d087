"""The settings of a checkpoint from version 0.3.0 or earlier, whose manifest records only a few of them."""

from dataclasses import asdict

import yaml

from distreplay.checkpoint.store import Checkpoint
from distreplay.config.reader import dump, validate
from distreplay.config.schema import Config
from distreplay.core.weights import read_weights


def old_config(last: Checkpoint, stored: Config) -> Config:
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
