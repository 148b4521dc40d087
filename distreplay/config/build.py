"""Builds typed settings from a tree of nodes. Pydantic checks each value, and an error names its file, line and key."""

import math
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cache, reduce
from operator import or_
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from distreplay.config.fields import child_types, is_section, settings_of
from distreplay.config.letter_case import as_choice, with_choices
from distreplay.config.nodes import Key, Node, dotted
from distreplay.config.scalars import read_scalar
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri
from distreplay.core.variables import OPENING, is_well_formed

_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
_adapter = cache(TypeAdapter)


def build(node: Node, types: tuple[Any, ...], model: Any) -> Any:
    """Return the node's value as one of `types`. `model` is the whole config's, where misplaced keys are looked for."""
    value = node.value
    sections = list(filter(is_section, types))
    if value is None and NoneType in types and not (sections and node.is_blank):
        return None
    takes_text = set(types) <= {str, Path, NoneType}
    if takes_text or (isinstance(value, str) and not node.error):
        _check_variables(node, types)
    if node.text and takes_text:
        if value is None and node.text != "~":
            node.refuse("needs a value, not null. If that is the text, put it in quotes.")
        stays_text = Path not in types or (str in types and is_uri(node.text))  # a Path would lose a URI's second slash
        return node.text if stays_text else Path(node.text)
    if node.error:
        raise InputError(node.error)
    if isinstance(value, float) and math.isnan(value):
        node.refuse("is NaN. Give a number.")
    if sections and (isinstance(value, dict) or node.is_blank):
        return _section(node, sections, model)
    if any(OPENING in f"{name}:" for name in node.children):  # YAML takes the `${env` of `${env: A}` for a key
        node.refuse("has ${env: in a key. Only a value can use a variable, written as ${env:NAME} with no space.")
    children = (build(child, child_types(types, name), model) for name, child in node.children.items())
    origins: list[Any] = [get_origin(kind) for kind in types]
    if Any in types and isinstance(value, dict | list):
        value = list(children) if isinstance(value, list) else dict(zip(node.children, children, strict=True))
    elif dict in origins and (isinstance(value, dict) or node.is_blank):
        value = dict(zip(map(str, node.children), children, strict=True))
    elif tuple in origins and (isinstance(value, list) or node.is_blank):
        value = tuple(children)
    elif value is False and Literal[False] in types:
        return False
    elif not isinstance(value, dict | list | NoneType) and node.text is not None and {str, Path} & set(types):
        value = Path(node.text) if Path in types else node.text
    elif isinstance(value, str) and {bool, int, float} & set(types):  # text cannot be meant, so quotes do no harm
        value = read_scalar(value) if read_scalar(value) is not None else value
    if int in types and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        return _adapter(reduce(or_, types)).validate_python(as_choice(value, types), strict=True)
    except ValidationError:
        node.refuse(f"must be {_either(noun for kind in types for noun in _nouns(kind))}, not {node}.")


def _check_variables(node: Node, types: tuple[Any, ...]) -> None:
    """Refuse a `${env:NAME}` that is mistyped, or that stands where no variable is read."""
    if not node.text or OPENING not in node.text:
        return
    if Any not in types:
        node.refuse(
            "cannot use ${env:NAME}, as a run stores this setting and shows it. Only arguments for your own code can, "
            "such as env.kwargs and a wrapper's args. Write the value, or let the shell put it into an override: "
            f'"{dotted(node.key)}=$NAME".'
        )
    if not is_well_formed(node.text):
        node.refuse(
            "must name a variable as ${env:NAME}, with letters, digits and underscores, and no default. "
            "For that text itself, write $${env:."
        )


def _section(node: Node, kinds: list[Any], model: Any) -> Any:
    """Build a section. Where it may be of several kinds, as `agent` may, its `name` chooses one."""
    kind = kinds[0]
    if len(kinds) > 1:
        named = {name: kind for kind in kinds for name in get_args(settings_of(kind)["name"].annotation)}
        if (choice := node.children.get("name")) is None:
            Node((*node.key, "name"), None, node.place).refuse(f"is missing. Set it to {_either(named)}.")
        own = [kind for kind in kinds if kind not in named.values()]  # the one that takes any module:Class
        kind = own[0] if ":" in (choice.text or "") else named[build(choice, (Literal[tuple(named)],), model)]
    settings = settings_of(kind)
    data = {}
    for name, child in node.children.items():
        if name not in settings:
            if any(name in settings_of(other) for other in kinds):
                chosen = node.children["name"]
                child.refuse(f"is not a setting of {chosen.text}. Remove it, or change {dotted(chosen.key)}.")
            child.refuse(f"is not a setting. {_suggestion(child.key, list(settings), model)}")
        data[name] = build(child, child_types((kind,), name), model)
    for name in (name for name in settings if settings[name].is_required() and name not in data):
        missing = Node((*node.key, name), {}, node.place)
        if not all(map(is_section, child_types((kind,), name))):
            missing.refuse("is missing, and has no default. Set it.")
        data[name] = build(missing, child_types((kind,), name), model)
    try:
        return _adapter(kind).validate_python(with_choices(kind, data))
    except ValidationError as error:
        message = str(error.errors()[0]["ctx"]["error"])
    # A section's own checks start their message with the key, as `distreplay.checks` does.
    path = re.split(r"[^\w.]", message)[0].split(".")
    if path[0] not in settings:
        raise InputError(f"{node.place}: {dotted(node.key)}: {message}")
    # A default has no line, so it takes that of its section.
    found = reduce(lambda parent, name: parent.children.get(name, parent), path, node)
    raise InputError(f"{found.place}: {dotted((*node.key, message))}")


def _suggestion(key: Key, known: list[str], model: Any) -> str:
    """Suggest a similar key, or the same key in another section, which is where a wrong indent puts it."""
    section = key[:-1]
    name = str(key[-1])
    elsewhere = list(dict.fromkeys(found for found in _all_keys((model,)) if found[-1] == name))
    close = get_close_matches(name.lower(), known, n=1, cutoff=0.8 if elsewhere else 0.6)
    if guesses := [(*section, found) for found in close] or elsewhere[:3]:
        return f"Did you mean {_either(map(dotted, guesses))}?"
    return f"{dotted(section) or 'The top level'} has {', '.join(known)}."


def _all_keys(types: tuple[Any, ...], key: Key = ()) -> Iterator[Key]:
    for section in filter(is_section, types):
        for name in settings_of(section):
            yield (*key, name)
            yield from _all_keys(child_types((section,), name), (*key, name))


def _nouns(kind: Any) -> tuple[str, ...]:
    if get_origin(kind) is tuple:
        return ("a list in [ ]" if ... in get_args(kind) else f"a list of {len(get_args(kind))} values in [ ]",)
    if get_origin(kind) is Literal:
        return tuple("false" if choice is False else choice for choice in get_args(kind))
    return ("null" if kind is NoneType else _NOUNS.get(kind, "a section of `key: value` lines"),)


def _either(words: Iterable[str]) -> str:
    *first, last = dict.fromkeys(words)
    return f"{', '.join(first)} or {last}" if first else last
