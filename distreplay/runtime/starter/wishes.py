"""What the user tells `init`: the env, its settings, and how many of it there are to be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distreplay.config.reader import given_keys
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError
from distreplay.envs.settings import EnvSettings

WORKER_KEYS = ("count", "envs", "on_learner", "device")


@dataclass(frozen=True)
class Wishes:
    env: EnvSettings
    env_keys: frozenset[str]  # the names of those settings that the user gave
    workers: dict[str, Any]  # likewise, with their values


def read_wishes(env_id: str, overrides: Sequence[str]) -> Wishes:
    keys = given_keys(Config, {}, overrides) - {"env", "workers"}
    allowed = [f"workers.{name}" for name in WORKER_KEYS]
    for key in sorted(keys, reverse=True):
        if key in ("env.id", "env.spaces") or not (key.startswith("env.") or key in allowed):
            raise InputError(
                f"init takes the env's other settings, and {', '.join(allowed)}, but not {key}. Change that in the "
                "file afterwards."
            )
    config = load_config({"env": {"id": env_id}, "agent": {"name": "sac"}}, overrides)
    env_keys = frozenset(key.split(".")[1] for key in keys if key.startswith("env."))
    workers = {name: getattr(config.workers, name) for name in WORKER_KEYS if f"workers.{name}" in keys}
    return Wishes(config.env, env_keys, workers)
