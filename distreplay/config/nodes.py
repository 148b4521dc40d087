"""A config before it is typed: a tree that remembers how and where each value was written."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple, NoReturn

import numpy as np
from pydantic import BaseModel

from distreplay.errors import InputError

MAX_DEPTH = 32

Key = tuple[Any, ...]


class Entry(NamedTuple):
    """One line of a section. A `path` of several parts reaches into the sections below."""

    path: Key
    node: Node
    overrides: bool = False
    layer: int = 0  # of its file: above those that the file extends


@dataclass(frozen=True)
class Node:
    """A section (`entries`), a list (`items`) or a single `value`. Overrides give a list entries too."""

    where: str  # file:line, or the override
    value: Any = None
    text: str | None = None  # the characters typed, for the settings that are text
    items: tuple[Node, ...] | None = None
    entries: tuple[Entry, ...] | None = None
    problem: str | None = None  # why an override is not YAML, which matters only if it is not text either

    @property
    def is_scalar(self) -> bool:
        return self.items is None and self.entries is None

    @property
    def is_section(self) -> bool:
        return self.items is None and self.entries is not None

    @property
    def is_null(self) -> bool:
        return self.is_scalar and self.value is None

    @property
    def is_blank(self) -> bool:
        return self.is_null and self.text == ""

    def __str__(self) -> str:
        if not self.is_scalar:
            return "a section" if self.is_section else "a list"
        if self.is_null:
            return "empty" if self.is_blank else "null"
        shown = repr(self.value) if isinstance(self.value, str) or not self.text else self.text
        return shown if len(shown) <= 60 else shown[:57] + "..."

    def refuse(self, key: Key, reason: str) -> NoReturn:
        raise InputError(f"{self.where}: {dotted(key) or 'The config'} {reason}")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def children(node: Node, key: Key, split_dots: bool) -> dict[Any, Node]:
    """The parts of a section by name, or of a list by position, with the overrides applied.

    `split_dots` reads `a.b: 1` as nested. It is off where the user chooses the names, as in `env.kwargs`.
    """
    found: dict[Any, Node] = dict(enumerate(node.items or ()))
    given: set[Any] = set()
    layers: dict[Any, int] = {}
    for path, child, overrides, layer in node.entries or ():
        if split_dots and len(path) == 1 and isinstance(path[0], str):
            path = tuple(path[0].split("."))
        name, rest = path[0], path[1:]
        if node.items is not None:
            if name not in map(str, found):
                child.refuse(key, f"is a list of {len(found)}, counted from 0; it has no item {name}.")
            name = int(name)
        if rest:
            child = Node(child.where, entries=(Entry(rest, child, overrides, layer),))
        old = found.get(name)
        if old and layers.get(name, layer) < layer:  # sections merge, and anything else is replaced
            given.discard(name)
            old = old if (rest or (old.is_section and (child.is_section or child.is_blank))) else None
        layers[name] = layer
        if old is None or (old.is_null if rest else overrides):
            found[name] = child
        elif rest and old.is_scalar:
            child.refuse((*key, name), f"is {old}, not a section, so it has no {dotted(rest)}.")
        elif rest or (name not in given and (child.is_section or child.is_blank)):
            found[name] = replace(old, entries=(old.entries or ()) + (child.entries or ()), text=None)
        else:
            child.refuse((*key, name), f"is given twice, first at {old.where}. Keep one.")
        if not rest:
            given.add(name)
    return found


def from_data(data: Any, where: str, depth: int = 0) -> Node:
    """The tree of Python data, which may hold settings objects as well as dicts and lists."""
    if depth > MAX_DEPTH:
        raise InputError(f"{where}: The config is nested more than {MAX_DEPTH} deep.")
    if isinstance(data, BaseModel):
        data = {name: getattr(data, name) for name in type(data).model_fields}
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        data = {field.name: getattr(data, field.name) for field in dataclasses.fields(data) if field.init}
    elif isinstance(data, Enum):
        data = data.value
    elif isinstance(data, np.generic):
        data = data.item()
    elif isinstance(data, PurePath):
        data = str(data)
    if isinstance(data, Mapping):
        entries = (Entry((name,), from_data(part, where, depth + 1)) for name, part in data.items())
        return Node(where, entries=tuple(entries))
    if isinstance(data, list | tuple):
        return Node(where, items=tuple(from_data(part, where, depth + 1) for part in data))
    return Node(where, data, data if isinstance(data, str) else None)
