"""Generates the JSON Schema for editors and the manual's page of settings, from the sections and their comments.

`python -m distreplay.config.reference > docs/settings.md` writes the page.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from distreplay.config.fields import is_section, settings_of, union_members
from distreplay.config.schema import Config
from distreplay.core.schedule import Schedule

# YAML 1.1 tools read 1e-3, and YAML 1.2 tools 1_000, as text.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[0-9.][0-9_.]*([eE][-+]?[0-9]+)?$"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string", NoneType: "null"}


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a config. It requires no key, as a config may extend another."""
    schema = _section_schema(Config)
    names = {"type": ["string", "array"], "items": {"type": "string"}}
    schema["properties"]["extends"] = {**names, "description": "Configs or presets that this one is laid over."}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "distreplay config", **schema}


def page() -> str:
    """Return the Markdown of docs/settings.md, which has a table for each section."""
    lines = ["# Settings", "", "`python -m distreplay.config.reference` generates this page from the code."]
    lines.append("[config.md](config.md) says how a config is written.")
    for section, setting in settings_of(Config).items():
        kinds = list(filter(is_section, union_members(setting.annotation)))
        rows: dict[
            tuple[str, str], dict[str, list[str]]
        ] = {}  # by key and description: the kinds that have each default
        for kind in kinds:
            for key, default, description in _rows(kind, f"{section}."):
                rows.setdefault((key, description), {}).setdefault(default, []).append(_kind_name(kind))
        lines += ["", f"## `{section}`", "", "| key | default | |", "|---|---|---|"]
        for (key, description), defaults in rows.items():
            everywhere = [default for default, names in defaults.items() if len(names) == len(kinds)]
            shown = everywhere or [f"{default} ({', '.join(names)})" for default, names in defaults.items()]
            if key == f"{section}.name":
                if not any(line.startswith(f"| `{key}`") for line in lines):
                    names = ", ".join(f"`{_kind_name(kind)}`" for kind in kinds[:-1])
                    lines.append(f"| `{key}` | required | {names}, or `module:Class` for your own |")
                continue
            lines.append(f"| `{key}` | {'; '.join(shown)} | " + re.sub(r"([|<*])", r"\\\1", description) + " |")
    lines += ["", "## A schedule", "", "| key | default | |", "|---|---|---|"]
    lines += [f"| `{key}` | {default} | {description} |" for key, default, description in _rows(Schedule, "RATE.")]
    return "\n".join(lines) + "\n"


@cache
def description_of(section: type, name: str) -> str:
    """Return the comment after a setting or on the line above it, in the section's class or a base class."""
    for base in section.__mro__:
        if name in inspect.get_annotations(base):
            found = re.search(rf"(?m)^(?:    # (.*)\n)?    {name}: .*?(?:  # (.*))?$", inspect.getsource(base))
            if found and (text := found[2] or found[1]):
                return text.replace("None", "null").replace("False", "false").replace("True", "true")
    return ""


def _kind_name(kind: type) -> str:
    return next(iter(get_args(settings_of(kind)["name"].annotation)), "own") if "name" in settings_of(kind) else ""


def _rows(section: Any, prefix: str) -> Iterator[tuple[str, str, str]]:
    """Yield the key, default and description of each setting in a section and in the sections below it."""
    for name, setting in settings_of(section).items():
        options = union_members(setting.annotation)
        description = description_of(section, name)
        inner = next((option for option in options if is_section(option) and option is not Schedule), None)
        if Schedule in options:
            description = f"a number or [a schedule](#a-schedule): {description}"
        choices = [f"`{c}`" for option in options if get_origin(option) is Literal for c in get_args(option)]
        if choices and str not in options:
            choices += ["`true`", "`false`"] * (bool in options) + ["a number"] * (float in options)
            description = f"{', '.join(choices)}: {description}"
        if inner is None or NoneType in options:
            yield (
                prefix + name,
                "required" if setting.is_required() else f"`{_format_default(_default(setting))}`",
                description,
            )
        if inner and str not in options:
            parts = {each.annotation for each in settings_of(inner).values()}
            if len(parts) == 1 and is_section(only := parts.pop()):  # one block of settings for each of several names
                yield f"{prefix}{name}.ROLE", "", f"ROLE is {', '.join(settings_of(inner))}"
                yield from _rows(only, f"{prefix}{name}.ROLE.")
            else:
                yield from _rows(inner, f"{prefix}{name}.")
        elif get_origin(setting.annotation) is tuple and is_section(item := get_args(setting.annotation)[0]):
            yield from _rows(item, f"{prefix}{name}.N.")
        elif get_origin(setting.annotation) is dict and is_section(item := get_args(setting.annotation)[1]):
            yield from _rows(item, f"{prefix}{name}.NAME.")


def _format_default(value: Any) -> str:
    if type(value) is int and value > 9999:
        return f"{value:_}"
    return value if isinstance(value, str) else json.dumps(value)


def _default(setting: FieldInfo) -> Any:
    value = setting.get_default(call_default_factory=True)
    if isinstance(value, tuple):
        return [{"name": part.name} if dataclasses.is_dataclass(part) else part for part in value]  # type: ignore[union-attr]
    return value


def _section_schema(section: type) -> dict[str, Any]:
    properties = {}
    for name, setting in settings_of(section).items():
        properties[name] = _type_schema(setting.annotation) | {"description": description_of(section, name)}
        if not setting.is_required() and not dataclasses.is_dataclass(default := _default(setting)):
            properties[name]["default"] = default
    if _kind_name(section) == "own" and "hidden" in properties:
        properties["name"]["pattern"] = ":"
    return {
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": {r"^\w+\.": {}},  # as in `replay.n_step: 3`
        "additionalProperties": False,
    }


def _type_schema(hint: Any) -> dict[str, Any]:
    origin = get_origin(hint)
    args = get_args(hint)
    if len(options := union_members(hint)) > 1:
        return {"anyOf": [_type_schema(option) for option in options]}
    if is_section(hint):
        return _section_schema(hint)
    if origin is Literal:
        return {"enum": list(args)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _type_schema(args[1])}
    if origin is tuple:
        count = {} if ... in args else {"minItems": len(args), "maxItems": len(args)}
        return {"type": "array", "items": _type_schema(args[0]), **count}
    if hint in (int, float):
        return {"anyOf": [{"type": _TYPES[hint]}, _NUMBER_AS_TEXT]}
    return {"type": _TYPES[hint]} if hint in _TYPES else {}


if __name__ == "__main__":
    print(page(), end="")
