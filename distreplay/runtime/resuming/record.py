"""What a checkpoint records of the settings that it was made under. Its manifest has this as `identity`."""

import math
from dataclasses import dataclass
from typing import Any

import yaml

from distreplay.checkpoint.store import Checkpoint
from distreplay.checks.preflight import Setup
from distreplay.config.reader import dump, validate
from distreplay.config.schema import Config
from distreplay.runtime.resuming import format_2
from distreplay.runtime.resuming.differences import differences
from distreplay.runtime.resuming.sources import Source, fingerprint, paths_of
from distreplay.runtime.resuming.table import Kind, kind_of


@dataclass(frozen=True)
class Record:
    config: Config
    env_id: str  # as the registry resolved it, so with its version
    step_limit: float | None  # of an episode, as `step_limit` gives it; None: it was not recorded
    sources: dict[str, Source]  # the files that the run has read, by the key that named each


def record_of(setup: Setup, last: Checkpoint | None) -> dict[str, Any]:
    """Return the record for a run's manifests. A file that an earlier start read keeps its entry from `last`."""
    sources = dict(last.manifest["identity"].get("sources", {})) if last else {}
    for key, path in paths_of(setup.config).items():
        if key not in sources:
            read_now = last is None or (key == "demos.path" and not last.manifest["demos"])
            sources[key] = {"path": path, "fingerprint": fingerprint(key, path) if read_now else None}
    limit = step_limit(setup)
    return {
        "config": dump(setup.config),
        "env.id": setup.factory.spec.id,
        "step_limit": None if limit == math.inf else limit,
        "sources": sources,
    }


def read_record(last: Checkpoint, stored: Config) -> Record:
    """Return a checkpoint's record. `stored` is the run's config.yaml, which fills in for that of an older release."""
    identity = last.manifest["identity"]
    if format_2.lacks_config(last):
        sources = {key: Source(path, None) for key, path in paths_of(stored).items()}
        return Record(format_2.config_of(last, stored), identity["env.id"], None, sources)
    config = validate(Config, yaml.safe_load(identity["config"]), origin=f"checkpoint {last.folder.name}")
    sources = {key: Source(**entry) for key, entry in identity["sources"].items()}
    return Record(config, identity["env.id"], identity["step_limit"] or math.inf, sources)


def is_outdated(record: Record, config: Config) -> bool:
    """Whether `config` has a change that a resume allows only at times, such as with `--same-task`."""
    keys = (difference.key for difference in differences(record.config, config))
    return any(kind_of(key, config.agent.name) is not Kind.FREE for key in keys)


def step_limit(setup: Setup) -> float:
    """The most steps of the agent's in an episode, by the config or else by the env's registration."""
    env, registered = setup.factory.settings, setup.factory.spec.max_episode_steps
    if env.max_episode_steps:
        return env.max_episode_steps
    if not registered or env.atari:
        return math.inf
    return math.ceil(registered / env.action_repeat)
