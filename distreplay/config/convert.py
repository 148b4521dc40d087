"""Nodes into plain data, read by the type of each setting: `2024` is a number as a seed, text as a folder."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from distreplay.config.nodes import Key, Node, children, dotted
from distreplay.config.scalars import read_scalar
from distreplay.errors import InputError

TAG = "name"  # the setting that picks one of several kinds of section

_NO_FIT = object()
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


class Setting(NamedTuple):
    hint: Any
    required: bool
    default: Any  # the value, or the function that makes it


class Converter:
    """Converts one tree, and keeps what is needed to place the errors that validators raise afterwards."""

    def __init__(self) -> None:
        self.places: dict[Key, str] = {}
        self.sections: dict[Key, type] = {}
        self.tags: dict[Key, str] = {}

    def convert(self, node: Node, hint: Any = Any, key: Key = (), default: Any = None) -> Any:
        self.places[key] = node.where
        options = options_of(hint)
        kinds = [option for option in options if is_section(option)]
        if node.is_null and NoneType in options and not (kinds and node.is_blank):
            return None
        if node.text and all(option in (str, Path, NoneType) for option in options):
            if node.is_null and node.text != "~":
                node.refuse(key, "needs a value, not null. If that is the text, put it in quotes.")
            return node.text
        if node.problem:
            raise InputError(node.problem)
        if isinstance(node.value, float) and math.isnan(node.value):
            node.refuse(key, "is NaN. Give a number.")
        if kinds and (node.is_section or node.is_blank):
            return self._section(node, kinds, key, default)
        # Text is the last resort of a union, so that `int | str` reads 3 as a number.
        for option in sorted(options, key=lambda option: option in (str, Path)):
            if (value := self._fit(node, option, key)) is not _NO_FIT:
                return value
        nouns = (noun for option in options for noun in _nouns(option))
        node.refuse(key, f"must be {_either(nouns)}, not {node}.")

    def _fit(self, node: Node, hint: Any, key: Key) -> Any:
        origin, args = get_origin(hint) or hint, get_args(hint)
        if origin is Literal or hint in _NOUNS:
            return _scalar(node, hint)
        if origin in (dict, Mapping):
            if not (node.is_section or node.is_blank):
                return _NO_FIT
            key_hint, value_hint = args or (Any, Any)
            return {
                str(name) if key_hint is str else name: self.convert(part, value_hint, (*key, name))
                for name, part in children(node, key, split_dots=False).items()
            }
        if origin in (list, tuple, Sequence):
            if node.items is None and not node.is_blank:
                return _NO_FIT
            parts = children(node, key, split_dots=False)
            hints = args if _is_fixed(hint) else (args[:1] or (Any,)) * len(parts)
            if len(hints) != len(parts):
                node.refuse(key, f"must be a list of {len(hints)} values, not of {len(parts)}.")
            return [self.convert(part, hints[index], (*key, index)) for index, part in parts.items()]
        if hint is NoneType or is_section(hint):
            return _NO_FIT
        return node.value if node.is_scalar else self._fit(node, dict if node.is_section else list, key)

    def _section(self, node: Node, kinds: list[type], key: Key, default: Any) -> dict[str, Any]:
        parts = children(node, key, split_dots=True)
        data: dict[str, Any] = {}
        kind = kinds[0]
        if len(kinds) > 1:
            by_tag = {tag: kind for kind in kinds for tag in get_args(settings_of(kind)[TAG].hint)}
            own = [kind for kind in kinds if settings_of(kind)[TAG].hint is str]  # named by an import path
            if TAG in parts and own and ":" in (parts[TAG].text or ""):
                tag: Any = parts[TAG].text
                by_tag[tag] = own[0]
            elif TAG in parts:
                tag = self.convert(parts[TAG], Literal[tuple(by_tag)], (*key, TAG))
            elif (tag := getattr(default() if callable(default) else default, TAG, None)) is None:
                node.refuse((*key, TAG), f"is missing. Set it to {_either(by_tag)}.")
            kind = by_tag[tag]
            data[TAG] = self.tags[key] = tag
        self.sections[key] = kind
        settings = settings_of(kind)
        for name, part in parts.items():
            if name not in settings:
                part.refuse((*key, name), self._unknown((*key, name), kinds))
            data[name] = self.convert(part, settings[name].hint, (*key, name), settings[name].default)
        for name, setting in settings.items():
            if setting.required and name not in data:
                if not all(map(is_section, options_of(setting.hint))):
                    node.refuse((*key, name), "is missing, and has no default. Set it.")
                data[name] = self.convert(Node(node.where, entries=()), setting.hint, (*key, name))
        return data

    def _unknown(self, key: Key, kinds: list[type]) -> str:
        section, name = key[:-1], str(key[-1])
        settings = settings_of(self.sections[section])
        offer = f"{dotted(section) or 'The top level'} has {', '.join(settings)}."
        if any(name in settings_of(kind) for kind in kinds):
            return f"is not a setting of {self.tags[section]}. Remove it, or change {dotted((*section, TAG))}."
        # A key in the wrong section is most often a wrong indent, or an override without its section.
        elsewhere = [found for found in _all_keys(self.sections[()]) if found[-1] == name]
        close = get_close_matches(name.lower(), settings, n=1, cutoff=0.8 if elsewhere else 0.6)
        if guesses := [(*section, found) for found in close] or elsewhere[:3]:
            offer = f"Did you mean {_either(map(dotted, guesses))}?"
        return f"is not a setting. {offer}"


@cache
def settings_of(section: type) -> dict[str, Setting]:
    if issubclass(section, BaseModel):
        return {
            name: Setting(field.annotation, field.is_required(), field.default_factory or field.default)
            for name, field in section.model_fields.items()
        }
    hints, missing = get_type_hints(section), dataclasses.MISSING
    settings = {}
    for field in dataclasses.fields(section):  # type: ignore[arg-type]
        default = field.default if field.default_factory is missing else field.default_factory
        if field.init:
            settings[field.name] = Setting(hints[field.name], default is missing, default)
    return settings


def _all_keys(section: type, key: Key = ()) -> list[Key]:
    keys = []
    for name, setting in settings_of(section).items():
        keys.append((*key, name))
        for kind in filter(is_section, options_of(setting.hint)):
            keys += _all_keys(kind, (*key, name))
    return list(dict.fromkeys(keys))


def _scalar(node: Node, hint: Any) -> Any:
    if not node.is_scalar or node.is_null:
        return _NO_FIT
    if hint in (str, Path):
        return _NO_FIT if node.text is None else node.text
    # Where text cannot be meant, quotes do no harm.
    value = read_scalar(node.value) if isinstance(node.value, str) else node.value
    if get_origin(hint) is Literal:
        fits = (c for c in get_args(hint) if c == node.text or (type(c) is type(value) and c == value))
        return next(fits, _NO_FIT)
    if type(value) is hint and value == value:
        return value
    if hint is int and type(value) is float and value.is_integer():
        return int(value)
    if hint is float and (type(value) is int or value in ("inf", "-inf")):
        return float(value)
    return _NO_FIT


def options_of(hint: Any) -> list[Any]:
    if get_origin(hint) is Annotated:
        return options_of(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [option for member in get_args(hint) for option in options_of(member)]
    return [hint]


def is_section(hint: Any) -> bool:
    return isinstance(hint, type) and (dataclasses.is_dataclass(hint) or issubclass(hint, BaseModel))


def _is_fixed(hint: Any) -> bool:
    return get_origin(hint) is tuple and ... not in get_args(hint)


def _nouns(hint: Any) -> list[str]:
    origin = get_origin(hint) or hint
    if origin is Literal:
        return [str(choice) for choice in get_args(hint)]
    if origin in (list, tuple, Sequence):
        return [f"a list of {len(get_args(hint))} values in [ ]" if _is_fixed(hint) else "a list in [ ]"]
    return ["null" if hint is NoneType else _NOUNS.get(hint, "a section of `key: value` lines")]


def _either(words: Iterable[str]) -> str:
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} or {last}" if first else last
