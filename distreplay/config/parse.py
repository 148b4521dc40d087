"""Files and `key=value` overrides into nodes.

The tree is built from YAML's events, not by a loader: so no tag can run code, and the limits apply before
the work is done.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import yaml

from distreplay.config.nodes import MAX_DEPTH, Entry, Node
from distreplay.config.scalars import read_scalar
from distreplay.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000  # with every alias written out

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_CORE + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def parse_file(source: str | Path) -> Node:
    node = _parse(_tidy(_decode(_read(source))), lambda line: f"{source}:{line}")
    if node is None:
        raise InputError(f"{source} is empty. A config holds `key: value` lines.")
    if not node.is_section:
        raise InputError(f"{node.where}: A config holds `key: value` lines, but this is {node}.")
    return node


def parse_override(override: str) -> Entry:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    where = override if len(override) <= 80 else override[:77] + "..."
    if not equals or not all(path):
        raise InputError(f"{where!r} is not an override. Write key=value, as in run.seed=1.")
    if len(path) > MAX_DEPTH:
        raise InputError(f"{where}: The key is nested more than {MAX_DEPTH} deep.")
    try:
        node = _parse(text, lambda _: where) or Node(where, read_scalar(text.strip()))
    except InputError as error:
        node = Node(where, text, problem=str(error))
    quoted = re.fullmatch(r"""(["']).*\1""", text, re.DOTALL) and node.is_scalar
    if node.is_null and read_scalar(text.strip()) is not None:  # `#1` is a comment only in a file
        node = Node(where, text)
    return Entry(path, node if quoted and not node.problem else replace(node, text=text), overrides=True)


def _read(source: str | Path) -> bytes:
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            raise InputError(f"{source} is a folder. Name a YAML file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{source} does not exist. Name a YAML file.") from None
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{source} is over {MAX_BYTES:,} bytes, the limit for a config. Is it the right file?")
    return data


def _decode(data: bytes) -> str:
    """Bytes of a legacy code page become U+FFFD: harmless in a comment, and refused in a value."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    return data.decode(encoding, errors="replace")


def _tidy(text: str) -> str:
    """Drop what editors and web pages leave that cannot be seen and means nothing."""
    lines = []
    for line in re.split(r"\r\n?|\n", text.rstrip("\x1a")):
        line = line.lstrip("\ufeff").rstrip()
        body = line.lstrip()
        indent = line[: len(line) - len(body)].replace("\xa0", " ")
        if body.startswith("#"):
            indent = indent.replace("\t", " ")
        lines.append(indent + body.replace(":\xa0", ": "))
    return "\n".join(lines) + "\n"


def _parse(text: str, where: Callable[[int], str]) -> Node | None:
    try:
        return _Builder(yaml.parse(text, Loader=_LOADER), where).document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(error, text.rstrip("\n").split("\n"), where)) from None
    except (yaml.YAMLError, UnicodeError):
        bad = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]", text)
        line = text.count("\n", 0, bad.start()) + 1 if bad else 1
        raise InputError(f"{where(line)}: This is not plain text. Save the config as UTF-8.") from None


def _syntax_message(error: yaml.MarkedYAMLError, lines: list[str], where: Callable[[int], str]) -> str:
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    rows = [min(mark.line, len(lines) - 1) for mark in marks] or [0]
    if tabbed := re.match(r" *\t\s*([^:]{0,60})", lines[rows[0]]):
        return f"{where(rows[0] + 1)}: {tabbed[1]} is indented with a tab. Indent with spaces."
    # An open quote or bracket, or a missing colon, is noticed lines after the place to mend.
    row = rows[0] if "block" in (error.context or "") else rows[-1]
    problem = error.problem or ""
    if "escape" in problem or "hexdecimal" in problem:
        advice = "Put text that has backslashes in single quotes."
    else:
        advice = "Check the indent, the space after each colon, and that quotes and brackets are closed."
    return f"{where(row + 1)}: {lines[row].strip()[:60]!r} is not valid YAML ({problem}). {advice}"


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], where: Callable[[int], str]) -> None:
        self._events = events
        self._where = where
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # the node, its values and its height
        self._values = 0
        self._deepest = 0

    def document(self) -> Node | None:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and not (node := self._node(event, 0)).is_blank:
                if found is not None:
                    self._refuse(event, "A second document starts here. Remove the `---` above it.")
                found = node
        return found

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, f"*{event.anchor} names no finished &anchor above. If it is text, quote it.")
            node, values, height = self._anchors[event.anchor]
            self._count(event, values, depth + height)
            return node
        values, deepest, self._deepest = self._values, self._deepest, depth
        self._count(event, 1, depth)
        if (tag := getattr(event, "tag", None)) not in _TAGS:
            self._refuse(event, f"The tag {str(tag).replace(_CORE, '!!')} is not allowed. Write a plain value.")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self._at(event), items=tuple(self._parts(depth + 1)))
        else:
            node = Node(self._at(event), entries=self._entries(depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - values, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return node

    def _scalar(self, event: yaml.ScalarEvent) -> Node:
        text = event.value
        if "\ufffd" in text:
            self._refuse(event, f"{text[:60]!r} is not in UTF-8 or UTF-16. Save the config as UTF-8.")
        if not event.style and re.fullmatch("[“„‘].*[”“’]", text):
            self._refuse(event, f'{text[:60]} is in curly quotes. Use straight ones (").')
        is_text = event.style or event.tag in ("!", _CORE + "str")
        return Node(self._at(event), text if is_text else read_scalar(text), text)

    def _parts(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth)

    def _entries(self, depth: int) -> tuple[Entry, ...]:
        own: list[Entry] = []
        merged: dict[tuple[object, ...], Entry] = {}
        parts = self._parts(depth)
        for key, node in zip(parts, parts, strict=True):
            if not key.is_scalar:
                raise InputError(f"{key.where}: A key must be a name, not {key}. Put text with braces in quotes.")
            if key.text != "<<":
                name = key.value if type(key.value) is int else key.text
                own.append(Entry((name,), replace(node, where=key.where)))
                continue
            for base in (node,) if node.items is None else node.items:
                if not base.is_section:
                    raise InputError(f"{key.where}: << merges sections, not {base}.")
                merged = {entry.path: entry for entry in base.entries or ()} | merged
        for entry in own:
            merged.pop(entry.path, None)
        return (*merged.values(), *own)

    def _count(self, event: yaml.Event, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self._refuse(event, f"The config is nested more than {MAX_DEPTH} deep, which is the limit.")
        if self._values > MAX_VALUES:
            self._refuse(event, f"The config has over {MAX_VALUES:,} values, aliases included, which is the limit.")

    def _at(self, event: yaml.Event) -> str:
        return self._where(event.start_mark.line + 1 if event.start_mark else 1)

    def _refuse(self, event: yaml.Event, reason: str) -> NoReturn:
        raise InputError(f"{self._at(event)}: {reason}")
