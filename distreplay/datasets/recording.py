"""The `env` settings under which a dataset's steps were taken, as far as they decide what the steps mean."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from distreplay.config.reader import dump
from distreplay.config.schema import Config

NamedWrapper = tuple[str, Mapping[str, Any] | None]  # a class's name, and its arguments if Gymnasium knows them


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Arguments may be secret, so each set of them is a hash: `mine:Shaped#1a2b3c4d`."""

    env: str  # its id, with its kwargs
    wrappers: list[str]
    reward: str | None  # `env.reward`
    action_repeat: int
    atari: bool

    @classmethod
    def of(cls, config: Config, outside_only: bool = False) -> "Recording":
        return cls.of_settings(yaml.safe_load(dump(config))["env"], outside_only)

    @classmethod
    def of_settings(cls, env: Mapping[str, Any], outside_only: bool) -> "Recording":
        """Read the `env` section of a config of any release. Steps of outside actors do not get `env.reward`."""
        reward = None if outside_only else env.get("reward")
        return cls(
            env=_named({"name": env.get("id", ""), "args": env.get("kwargs")}),
            wrappers=[_named(wrapper) for wrapper in env.get("wrappers", ())],
            reward=_named(reward) if reward else None,
            action_repeat=env.get("action_repeat", 1),
            atari=env.get("atari", False),
        )

    @classmethod
    def of_run(cls, config_text: str) -> "Recording":
        """Read a run's stored config."""
        config = yaml.safe_load(config_text)
        outside_only = bool(config.get("ingest")) and config.get("workers", {}).get("count") == 0
        return cls.of_settings(config["env"], outside_only)


def _named(plugin: str | Mapping[str, Any]) -> str:
    if isinstance(plugin, str):
        return plugin
    if not plugin.get("args"):
        return str(plugin["name"])
    text = json.dumps(_in_order(plugin["args"]), default=str)
    return f"{plugin['name']}#{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _in_order(value: Any) -> Any:
    """Return arguments in a form that the order of their keys does not change, nor whether 2 is written 2.0."""
    if isinstance(value, Mapping):
        return sorted((str(key), _in_order(part)) for key, part in value.items())
    if isinstance(value, list):
        return [_in_order(part) for part in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
