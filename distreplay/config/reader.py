"""Reading a config into its model, and writing it out again. Every refusal is one `InputError`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from distreplay.config.convert import Converter, settings_of
from distreplay.config.extend import extended
from distreplay.config.nodes import Key, Node, dotted, from_data
from distreplay.config.parse import parse_file, parse_override
from distreplay.config.scalars import read_scalar
from distreplay.errors import InputError

M = TypeVar("M", bound=BaseModel)


def read_config(model: type[M], source: str | Path, overrides: Sequence[str] = ()) -> M:
    """Read a YAML file, then apply the `a.b.c=value` overrides in order."""
    return read_with_folders(model, Path(source), overrides)[0]


def validate(model: type[M], data: Mapping[str, Any], overrides: Sequence[str] = (), origin: str = "config") -> M:
    """`read_config` for data that came from no file; `origin` stands for it in messages."""
    if not (root := from_data(data, origin)).is_section:
        root.refuse((), f"must be a mapping, not {root}.")
    return _build(model, extended(root)[0], overrides)


def read_with_folders(
    model: type[M], source: Path | Mapping[str, Any], overrides: Sequence[str]
) -> tuple[M, list[Path]]:
    """A file or a dict; and the folders of it and of the files that it extends."""
    if isinstance(source, Mapping):
        root, folders = extended(from_data(source, "config"))
    else:
        root, folders = extended(replace(parse_file(source), where=str(source)), source.expanduser())
    return _build(model, root, overrides), folders


def dump(config: BaseModel) -> str:
    """YAML with every setting, which `read_config` reads back equal."""
    data = Converter().convert(from_data(config, "config"))
    try:
        return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    except yaml.representer.RepresenterError as error:
        raise InputError(
            f"The config holds a {type(error.args[-1]).__name__}, which YAML cannot. Use numbers, text, "
            "lists and dicts, and pass other objects to gymnasium.register."
        ) from None


def _build(model: type[M], root: Node, overrides: Sequence[str]) -> M:
    root = replace(root, entries=(*(root.entries or ()), *map(parse_override, overrides)))
    converter = Converter()
    data = converter.convert(root, model)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = min(error.errors(), key=lambda found: _of_another_kind(found["loc"], converter))
        raise InputError(_explain(first, converter)) from None


def _of_another_kind(location: Key, converter: Converter) -> bool:
    """Pydantic also says why a section is none of the other members of its union."""
    return any(
        location[: len(key)] == key
        and location[len(key) :][:1] not in ((), (tag,), (converter.sections[key].__name__,))
        for key, tag in converter.tags.items()
    )


def _explain(error: Mapping[str, Any], converter: Converter) -> str:
    key = _key_of(error["loc"], converter)
    if error["type"] in ("value_error", "assertion_error"):
        key, message = _qualify(key, str(error["ctx"]["error"]), converter)
    else:
        rule = re.sub(r"^\w+ should", "must", error["msg"])
        message = f"{dotted(key)} {rule}, not {error['input']!r}."
    while key not in converter.places:  # a default has no line, so take that of its section
        key = key[:-1]
    return f"{converter.places[key]}: {message}"


def _key_of(location: Key, converter: Converter) -> Key:
    """Pydantic's location, less the names that it gives to the members of a union."""
    key: Key = ()
    tag = None
    for part in location:
        section = converter.sections.get(key)
        if part != tag and ((*key, part) in converter.places or (section and part in settings_of(section))):
            key = (*key, part)
            tag = converter.tags.get(key)
        else:
            tag = None
    return key


def _qualify(key: Key, message: str, converter: Converter) -> tuple[Key, str]:
    """A validator's message starts with a key relative to its section: make that the whole key."""
    start = re.match(r"\w+(?:\.\w+)*", message)
    named = tuple(int(part) if part.isdecimal() else part for part in start[0].split(".")) if start else ()
    for length in range(len(key), -1, -1):
        section = converter.sections.get(key[:length])
        if named and section and named[0] in settings_of(section):
            return (*key[:length], *named), dotted((*key[:length], message))
    return key, f"{dotted(key)}: {message}" if key else message


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """Quote whatever `read_scalar` would not read as text, or an editor's clean-up would change."""
        plain = isinstance(read_scalar(text), str) and text.isprintable() and text[0] not in "“„‘"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')

    def represent_items(self, items: list[Any]) -> yaml.Node:
        on_one_line = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=on_one_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)
