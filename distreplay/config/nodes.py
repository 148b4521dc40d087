"""A config's values with their file and line, and how files and overrides are merged into one tree of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import reduce
from pathlib import PurePath
from typing import Any, NoReturn, get_origin

import numpy as np

from distreplay.config.fields import child_types, is_section, settings_of
from distreplay.core.errors import InputError

MAX_DEPTH = 32

Key = tuple[Any, ...]


@dataclass
class Node:
    """One value of a config. Each source gives a flat list of these, parents first, which `merge` links up."""

    key: Key
    value: Any  # {} for a section and [] for a list, whose contents are nodes of their own
    place: str  # file:line, or the override
    text: str | None = None  # as typed, since `2024` is a number for a seed but text for a folder
    overrides: bool = False  # replaces a section instead of merging with it
    error: str | None = None  # raised only if the value is used, as a later file or override may replace it
    children: dict[Any, "Node"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.key) > MAX_DEPTH:
            raise InputError(f"{self.place}: The config is nested more than {MAX_DEPTH} deep, which is the limit.")

    @property
    def is_blank(self) -> bool:
        return self.value is None and self.text == ""

    def __str__(self) -> str:
        if isinstance(self.value, dict | list):
            return "a section" if isinstance(self.value, dict) else "a list"
        if self.value is None:
            return "empty" if self.is_blank else "null"
        return (self.text if self.text and not isinstance(self.value, str) else repr(self.value))[:60]

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self.place}: {dotted(self.key) or 'The config'} {reason}")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def from_data(data: Any, place: str, key: Key = ()) -> Iterator[Node]:
    """Yield the nodes of Python data, which may hold settings objects as well as dicts and lists."""
    if is_section(type(data)):
        data = {name: getattr(data, name) for name in settings_of(data.__class__)}
    elif isinstance(data, Enum | np.generic | PurePath):
        data = data.value if isinstance(data, Enum) else data.item() if isinstance(data, np.generic) else str(data)
    if isinstance(data, Mapping | list | tuple):
        yield Node(key, {} if isinstance(data, Mapping) else [], place)
        for name, child in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from from_data(child, place, (*key, name))
    else:
        yield Node(key, data, place, data if isinstance(data, str) else None)


def merge(root: Node, nodes: Iterable[Node], model: Any) -> None:
    """Add the nodes of one file or override to the tree. Sections merge, and anything else is replaced."""
    given: dict[Key, str] = {}  # where this source sets each key
    entered: dict[Key, str] = {}  # and where it sets something below each
    for node in nodes:
        parent = root
        (*path, last) = _split_dots(node.key, model)
        try:
            for name in path:
                name = _child_name(parent, name, node.place)
                if name not in parent.children or parent.children[name].value is None:
                    parent.children[name] = Node((*parent.key, name), {}, node.place)
                if not isinstance((child := parent.children[name]).value, dict | list):
                    raise InputError(f"{node.place}: {dotted(child.key)} is {child}, not a section.")
                parent = child
                entered.setdefault(parent.key, node.place)
            name = _child_name(parent, last, node.place)
            node.key = (*parent.key, name)
            merges = isinstance(node.value, dict) or node.is_blank
            if first := given.get(node.key) or (not merges and entered.get(node.key)):
                node.refuse(f"is given twice, first at {first}. Keep one.")
        except InputError as error:
            parent.error = parent.error or str(error)
            continue
        given[node.key] = node.place
        old = parent.children.get(name)
        if node.overrides or not (merges and old and isinstance(old.value, dict)):
            parent.children[name] = node


def _split_dots(written: Key, model: Any) -> Key:
    """Read `a.b: 1` as nested keys, except where the user chooses the names, as in `env.kwargs`.

    Below a mapping of single values all the rest is one name, as in `replay.storage.observation.images.top`.
    """
    key: Key = ()
    for name in written:
        splits = isinstance(name, str) and "." in name and any(map(is_section, reduce(child_types, key, (model,))))
        key += tuple(name.split(".")) if splits else (name,)
    types: tuple[Any, ...] = (model,)
    for depth, name in enumerate(key[:-1]):
        below = child_types(types, name)
        is_mapping = any(get_origin(kind) is dict for kind in types)
        if is_mapping and Any not in below and not any(map(is_section, below)):
            return (*key[:depth], dotted(key[depth:]))
        types = below
    return key


def _child_name(parent: Node, name: Any, place: str) -> Any:
    """Read the `0` of `agent.hidden.0` as a position where `parent` is a list."""
    if isinstance(parent.value, dict) or isinstance(name, int):
        return name
    if name not in map(str, parent.children):
        size = len(parent.children)
        raise InputError(f"{place}: {dotted(parent.key)} is a list of {size}, counted from 0; it has no item {name}.")
    return int(name)
