"""Every setting, from the code and its comments: as a JSON Schema for editors, and as the manual's page.

`python -m distreplay.config.reference > docs/settings.md` writes the page.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from distreplay.config.convert import TAG, Setting, is_section, options_of, settings_of
from distreplay.config.schema import Config

# YAML 1.1 tools read 1e-3, and YAML 1.2 tools 1_000, as text.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[0-9.][0-9_.]*([eE][-+]?[0-9]+)?$"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string", NoneType: "null"}


def json_schema() -> dict[str, Any]:
    """It requires no key, as a config may extend another."""
    schema = _section(Config)
    names = {"type": ["string", "array"], "items": {"type": "string"}}
    schema["properties"]["extends"] = {**names, "description": "Configs or presets that this one is laid over."}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "distreplay config", **schema}


def page() -> str:
    lines = ["# Settings", "", "`python -m distreplay.config.reference` generates this page from the code."]
    lines.append("[config.md](config.md) says how a config is written.")
    for section, setting in settings_of(Config).items():
        kinds = list(filter(is_section, options_of(setting.hint)))
        rows: dict[tuple[str, str], dict[str, list[str]]] = {}  # by key and meaning: the kinds that have each default
        for kind in kinds:
            for key, default, meaning in _rows(kind, f"{section}."):
                rows.setdefault((key, meaning), {}).setdefault(default, []).append(_kind_name(kind))
        lines += ["", f"## `{section}`", "", "| key | default | |", "|---|---|---|"]
        for (key, meaning), defaults in rows.items():
            everywhere = [default for default, names in defaults.items() if len(names) == len(kinds)]
            shown = everywhere or [f"{default} ({', '.join(names)})" for default, names in defaults.items()]
            if key == f"{section}.{TAG}":
                if not any(line.startswith(f"| `{key}`") for line in lines):
                    names = ", ".join(f"`{_kind_name(kind)}`" for kind in kinds[:-1])
                    lines.append(f"| `{key}` | required | {names}, or `module:Class` for your own |")
                continue
            lines.append(f"| `{key}` | {'; '.join(shown)} | {re.sub(r'([|<*])', _escaped, meaning)} |")
    return "\n".join(lines) + "\n"


@cache
def meaning_of(section: type, name: str) -> str:
    """The comment after a setting or on the line above it, here or in a base class."""
    for base in section.__mro__:
        if name in inspect.get_annotations(base):
            found = re.search(
                rf"^(?:    # (.*)\n)?    {name}: .*?(?:  # (.*))?$", inspect.getsource(base), re.MULTILINE
            )
            if found and (text := found[2] or found[1]):
                return text.replace("None", "null").replace("False", "false").replace("True", "true")
    return ""


def _escaped(match: re.Match[str]) -> str:
    return "\\" + match[1]


def _kind_name(kind: type) -> str:
    return next(iter(get_args(settings_of(kind)[TAG].hint)), "own") if TAG in settings_of(kind) else ""


def _rows(section: type, prefix: str) -> Iterator[tuple[str, str, str]]:
    for name, setting in settings_of(section).items():
        options, meaning = options_of(setting.hint), meaning_of(section, name)
        inner = next(filter(is_section, options), None)
        if choices := [f"`{c}`" for option in options if get_origin(option) is Literal for c in get_args(option)]:
            meaning = f"{', '.join(choices)}: {meaning}"
        if inner is None or NoneType in options:
            yield prefix + name, "required" if setting.required else f"`{_shown(_default(setting))}`", meaning
        if inner and str not in options:
            parts = {each.hint for each in settings_of(inner).values()}
            if len(parts) == 1 and is_section(only := parts.pop()):  # one block of settings for each of several names
                yield f"{prefix}{name}.ROLE", "", f"ROLE is {', '.join(settings_of(inner))}"
                yield from _rows(only, f"{prefix}{name}.ROLE.")
            else:
                yield from _rows(inner, f"{prefix}{name}.")
        elif get_origin(setting.hint) is tuple and is_section(item := get_args(setting.hint)[0]):
            yield from _rows(item, f"{prefix}{name}.N.")


def _shown(value: Any) -> str:
    return (
        value if isinstance(value, str) else f"{value:_}" if type(value) is int and value > 9999 else json.dumps(value)
    )


def _default(setting: Setting) -> Any:
    value = setting.default() if callable(setting.default) else setting.default
    if isinstance(value, tuple):
        return [{"name": part.name} if dataclasses.is_dataclass(part) else part for part in value]  # type: ignore[union-attr]
    return value


def _section(section: type) -> dict[str, Any]:
    properties = {}
    for name, setting in settings_of(section).items():
        properties[name] = _type(setting.hint) | {"description": meaning_of(section, name)}
        if not setting.required and not dataclasses.is_dataclass(default := _default(setting)):
            properties[name]["default"] = default
    if _kind_name(section) == "own" and "hidden" in properties:
        properties[TAG]["pattern"] = ":"
    dotted: dict[str, Any] = {r"^\w+\.": {}}  # as in `replay.n_step: 3`
    return {
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": dotted,
        "additionalProperties": False,
    }


def _type(hint: Any) -> dict[str, Any]:
    origin, args = get_origin(hint), get_args(hint)
    if len(options := options_of(hint)) > 1:
        return {"anyOf": [_type(option) for option in options]}
    if is_section(hint):
        return _section(hint)
    if origin is Literal:
        return {"enum": list(args)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _type(args[1])}
    if origin is tuple:
        count = {} if ... in args else {"minItems": len(args), "maxItems": len(args)}
        return {"type": "array", "items": _type(args[0]), **count}
    if hint in (int, float):
        return {"anyOf": [{"type": _TYPES[hint]}, _NUMBER_AS_TEXT]}
    return {"type": _TYPES[hint]} if hint in _TYPES else {}


if __name__ == "__main__":
    print(page(), end="")
