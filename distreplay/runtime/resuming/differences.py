"""The settings in which two configs differ, and how each difference is written as an override."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import yaml

from distreplay.config.fields import is_section, settings_of
from distreplay.config.scalars import read_scalar
from distreplay.core.imports import Plugin
from distreplay.core.schedule import Schedule


@dataclass(frozen=True)
class Difference:
    """A setting with its two values, as plain data. A section that is off is None, and one that is on a dict."""

    key: str
    before: Any
    after: Any

    def describe(self) -> list[str]:
        """Say what changed. Of free-form arguments such as `env.kwargs`, there is a line for each that changed."""
        if not self._is_between_dicts:
            return [f"{self.key}: {as_yaml(self.before)} → {as_yaml(self.after)}"]
        return [
            f"{self.key}.{name}: {_entry(self.before, name)} → {_entry(self.after, name)}" for name in self._names()
        ]

    def overrides(self) -> list[str]:
        """Return the `key=value` words that turn `before` into `after`."""
        if self._is_between_dicts and all(name in self.after and _is_name(name) for name in self._names()):
            return [override(f"{self.key}.{name}", self.after[name]) for name in self._names()]
        return [override(self.key, self.after)]

    @property
    def _is_between_dicts(self) -> bool:
        return isinstance(self.before, dict) and isinstance(self.after, dict) and self.key != "agent"

    def _names(self) -> list[Any]:
        shared = self.before.keys() & self.after.keys()
        same = {name for name in shared if self.before[name] == self.after[name]}
        return [name for name in self.before | self.after if name not in same]


def differences(before: Any, after: Any, key: str = "") -> Iterator[Difference]:
    """Yield the differences between two configs, or two of their sections. Another agent is one, with key `agent`."""
    if type(before) is type(after) and is_section(type(after)) and not isinstance(after, Schedule | Plugin):
        for name in settings_of(after.__class__):
            yield from differences(getattr(before, name), getattr(after, name), f"{key}.{name}".lstrip("."))
    elif as_data(before) != as_data(after):
        yield Difference(key, as_data(before), as_data(after))


def as_data(value: Any) -> Any:
    """Return a setting as dicts, lists and scalars. A plug-in with no arguments is just its name."""
    if isinstance(value, Plugin) and not value.args:
        return value.name
    if is_section(type(value)):
        return {name: as_data(getattr(value, name)) for name in settings_of(value.__class__)}
    if isinstance(value, dict):
        return {name: as_data(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(part) for part in value]
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, PurePath) else value


def override(key: str, value: Any) -> str:
    return f"{key}={as_yaml(as_data(value))}"


def as_yaml(value: Any, nested: bool = False) -> str:
    """Write plain data on one line, so that an override reads it back equal."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_yaml(name, True)}: {as_yaml(part, True)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_yaml(part, True) for part in value) + "]"
    if not isinstance(value, str):
        return yaml.safe_dump(value).partition("\n")[0]
    if _needs_no_quotes(value, nested):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")


def _needs_no_quotes(text: str, nested: bool) -> bool:
    marks = "_./-" if nested else "_./-:"
    plain = all(letter.isalnum() or letter in marks for letter in text)
    return plain and isinstance(read_scalar(text), str) and text[0] not in "-:." and text[-1] != ":"


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier()


def _entry(arguments: dict[Any, Any], name: Any) -> str:
    return as_yaml(arguments[name]) if name in arguments else "not set"
