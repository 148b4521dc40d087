"""What a logger is told of a run's config. Free-form arguments and credentials in URIs are left out."""

import dataclasses
import re
from enum import Enum
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from distreplay.metrics.curves import flat_settings

LEFT_OUT = "..."


def public_settings(config: BaseModel) -> dict[str, Any]:
    """Return the config as nested dicts, without any mapping whose keys the user chooses, such as `env.kwargs`."""
    settings = _public(config)
    run = settings["run"]
    for name in ("dir", "init_from"):
        run[name] = run[name] and public_location(run[name], settings)
    if demos := settings["demos"]:
        demos["path"] = public_location(demos["path"], settings)
    return settings


def public_location(location: str, settings: dict[str, Any]) -> str:
    """Return a run's folder or URI without credentials, and without the free-form values that a sweep names it by.

    For example, `sweep/env.kwargs.key=abc,agent.lr=0.1` becomes `sweep/env.kwargs.key=...,agent.lr=0.1`.
    """
    values = flat_settings(settings)

    def public_part(found: re.Match[str]) -> str:
        key = found["key"]
        is_setting = key.partition(".")[0] in settings
        is_single_value = key in values and "{" not in values[key]
        return found[0] if is_single_value or not is_setting else f"{key}={LEFT_OUT}"

    return re.sub(r"(?P<key>[\w.+-]+)=[^,/]*", public_part, without_credentials(location))


def without_credentials(text: str) -> str:
    """Remove the user, the password and the query from a URI. Other text is returned as it is."""
    if not (found := re.match(r"(?s)([A-Za-z][\w+.-]*://)(.*)", text)):
        return text
    # A key may hold a slash or a question mark that was not escaped, so all before the last @ goes.
    return found[1] + found[2].rpartition("@")[2].partition("?")[0]


def _public(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return _section(value, list(type(value).model_fields))
    if dataclasses.is_dataclass(value):
        return _section(value, [field.name for field in dataclasses.fields(value) if field.init])
    if isinstance(value, list | tuple):
        return [_public(part) for part in value]
    if isinstance(value, Enum):
        return value.value
    return without_credentials(str(value)) if isinstance(value, str | PurePath) else value


def _section(section: Any, names: list[str]) -> dict[str, Any]:
    """A section is a class of the schema, so a setting that holds a dict is free-form."""
    values = {name: getattr(section, name) for name in names}
    return {name: _public(value) for name, value in values.items() if not isinstance(value, dict)}
