"""Parses YAML files and `key=value` overrides. PyYAML only composes them, so no tag can run code."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from distreplay.config.nodes import MAX_DEPTH, Key, Node
from distreplay.config.scalars import read_scalar
from distreplay.core.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000  # with every alias written out

_CORE = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_CORE + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
# Within YAML's { } and [ ], a brace ends an unquoted value. So those of `${env:NAME}` are parsed as private characters.
_VARIABLE = re.compile(r"\$\{(env:\w*)\}")
_MASKED_VARIABLE = re.compile("\\$\ue000(env:\\w*)\ue001")


def parse_file(source: Path) -> list[Node]:
    """Return the nodes of a file, the first of which is the whole document."""
    try:
        with source.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{source} is over {MAX_BYTES:,} bytes, the limit for a config. Is it the right file?")
    # YAML marks its encodings as JSON does. Windows-1252 letters become U+FFFD, which only a comment may hold.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Editors and web pages leave invisible characters: Ctrl-Z, BOMs, no-break spaces and tabs before a comment.
    lines = (line.lstrip("\ufeff").rstrip() for line in re.split(r"\r\n?|\n", text.rstrip("\x1a")))
    text = re.sub(r"(?m)^[ \t\xa0]+(?=#)|^[ \xa0]+|(?<=:)\xa0", lambda gap: " " * len(gap[0]), "\n".join(lines) + "\n")
    if not (nodes := _parse(text, lambda row: f"{source}:{row + 1}")):
        raise InputError(f"{source} is empty. A config holds `key: value` lines.")
    return nodes


def parse_override(override: str) -> list[Node]:
    """Return the nodes of `a.b=value`. A text setting takes the value as typed, so it need not be valid YAML."""
    name, equals, text = override.partition("=")
    key = tuple(name.strip().split("."))
    place = override if len(override) <= 80 else override[:77] + "..."
    if not equals or not all(key):
        raise InputError(f"{place!r} is not an override. Write key=value, as in run.seed=1.")
    try:
        top, *rest = _parse(text, lambda _: place) or [Node((), None, place)]
    except InputError as error:
        top = Node((), text, place, text, error=str(error))
        rest = []
    if top.value is None and read_scalar(text.strip()) is not None:  # `#1` is a comment only in a file
        top.value = text
    quoted = isinstance(top.value, str) and re.fullmatch(r"""(["']).*\1""", text, re.DOTALL)
    for node in rest:
        node.key = (*key, *node.key)
    return [replace(top, key=key, text=top.text if quoted else text, overrides=True), *rest]


def _parse(text: str, place: Callable[[int], str]) -> list[Node]:
    """Return the nodes of YAML text. `place` gives the name of a line, counted from 0."""
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        row = text.count("\n", 0, bad.start())
        raise InputError(f"{place(row)}: This is not plain text. Save the config as UTF-8.")
    masked = _VARIABLE.sub("$\ue000\\1\ue001", text)
    try:
        composed: Any = yaml.compose_all(masked, lambda stream: _Composer(stream, place))  # type: ignore[arg-type]
        documents = (root for root in composed if root.value != "" or root.style)
        first = next(documents, None)
        second = next(documents, None)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, place) from None
    if second:
        raise InputError(f"{place(second.start_mark.line)}: A second document starts here. Remove the `---` above it.")
    return list(_flatten(first, (), first.start_mark.line, place)) if first else []


def _syntax_error(error: Any, text: str, place: Callable[[int], str]) -> InputError:
    lines = text.rstrip("\n").split("\n")
    start = error.context_mark
    row = min(error.problem_mark.line, len(lines) - 1)
    if tabbed := re.match(r" *\t\s*([^:]{0,60})", lines[row]):
        return InputError(f"{place(row)}: {tabbed[1]} is indented with a tab. Indent with spaces.")
    # An open quote or bracket, or a missing colon, is noticed lines after the place to mend.
    if start and (isinstance(error, yaml.scanner.ScannerError) or text.startswith(("[", "{"), start.index)):
        row = min(start.line, row)
    advice = "Check the indent, the space after each colon, and that quotes and brackets are closed."
    if re.search(r'".*\\', lines[row]):
        advice = "Put text that has backslashes in single quotes."
    return InputError(f"{place(row)}: {lines[row].strip()[:60]!r} is not valid YAML ({error.problem}). {advice}")


def _flatten(item: Any, key: Key, row: int, place: Callable[[int], str]) -> Iterator[Node]:
    """Yield the nodes of one of PyYAML's, whose key is on line `row`."""
    if isinstance(item, yaml.ScalarNode):
        yield Node(key, item.value if item.style else read_scalar(item.value), place(row), item.value)
    elif isinstance(item, yaml.SequenceNode):
        yield Node(key, [], place(row))
        for position, child in enumerate(item.value):
            yield from _flatten(child, (*key, position), child.start_mark.line, place)
    else:
        yield Node(key, {}, place(row))
        for name, (line, child) in _pairs(item, place):
            yield from _flatten(child, (*key, name), line, place)


def _pairs(mapping: Any, place: Callable[[int], str]) -> list[tuple[Any, Any]]:
    """Return each key of a mapping with its line and value, after those that it inherits through `<<`."""
    own = []
    inherited: dict[Any, Any] = {}
    for name, child in mapping.value:
        row = name.start_mark.line
        if (read := next(_flatten(name, (), row, place))).text is None:
            raise InputError(f"{read.place}: A key must be a name, not {read}. Put text with braces in quotes.")
        if read.text != "<<" or name.style:
            own.append((read.value if type(read.value) is int else read.text, (row, child)))
            continue
        for base in child.value if isinstance(child, yaml.SequenceNode) else [child]:
            if not isinstance(base, yaml.MappingNode):
                raise InputError(f"{read.place}: << merges only sections.")
            inherited = dict(_pairs(base, place)) | inherited
    names = dict(own)
    return [pair for pair in inherited.items() if pair[0] not in names] + own


class _Composer(yaml.composer.Composer, yaml.CSafeLoader):
    """PyYAML's composer on libyaml's parser. It checks each value as it comes, so a huge input is refused early."""

    def __init__(self, text: str, place: Callable[[int], str]) -> None:
        yaml.CSafeLoader.__init__(self, text)
        self.anchors = {}
        self.place = place
        self.depth = 0
        self.count = 0
        self.sizes: dict[yaml.Node, int] = {}  # how many values each finished node holds

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        tag = getattr(event, "tag", None)
        text = _MASKED_VARIABLE.sub(r"${\1}", getattr(event, "value", ""))
        before = self.count
        if isinstance(event, yaml.AliasEvent) and event.anchor in self.anchors:
            self.count += self.sizes.get(self.anchors[event.anchor], MAX_VALUES)  # unfinished: it holds itself
        else:
            self.count += 1
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again, and PyYAML does not
        place = self.place(event.start_mark.line)
        if self.depth > MAX_DEPTH:
            raise InputError(f"{place}: The config is nested more than {MAX_DEPTH} deep, which is the limit.")
        if self.count > MAX_VALUES:
            raise InputError(f"{place}: The config has over {MAX_VALUES:,} values, with its aliases written out.")
        if tag not in _TAGS:
            raise InputError(f"{place}: The tag {event.tag.replace(_CORE, '!!')} is not allowed. Write a plain value.")
        if "\ufffd" in text:
            raise InputError(f"{place}: {text[:60]!r} is not in UTF-8 or UTF-16. Save the config as UTF-8.")
        if re.fullmatch("[“„‘].*[”“’]", text) and not event.style:
            raise InputError(f'{place}: {text[:60]} is in curly quotes. Use straight ones (").')
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.ScalarEvent):
            node.value = text
        self.anchors[event.anchor] = node
        self.sizes[node] = self.count - before
        if tag in ("!", _CORE + "str"):
            node.style = '"'
        return node
