"""Reads a config, with the configs that it extends and its overrides, and writes one out as YAML."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel

from distreplay.config.build import build
from distreplay.config.nodes import Node, dotted, from_data, merge
from distreplay.config.parse import parse_file, parse_override
from distreplay.config.presets import PRESETS, find_config
from distreplay.config.scalars import read_scalar
from distreplay.config.targets import merge_layer
from distreplay.core.errors import InputError

M = TypeVar("M", bound=BaseModel)
MAX_FILES = 16


def read_config(model: type[M], source: str | Path, overrides: Sequence[str] = ()) -> M:
    """Read a YAML file, then apply the `a.b.c=value` overrides in order."""
    return read_with_folders(model, Path(source), overrides)[0]


def validate(model: type[M], data: Mapping[str, Any], overrides: Sequence[str] = (), origin: str = "config") -> M:
    """Read a config from a dict. Errors name `origin` in place of a file and line."""
    return read_with_folders(model, data, overrides, origin)[0]


def read_with_folders(
    model: type[M], source: Path | Mapping[str, Any], overrides: Sequence[str], origin: str = "config"
) -> tuple[M, list[Path], frozenset[str], frozenset[str]]:
    """Read a file or a dict. Also return the folders of it and of the files that it extends, its own first.

    The third result is the dotted keys whose values come from presets, and the fourth is its `given_keys`.
    """
    root, folders, preset_nodes = _merged(model, source, overrides, origin)
    preset_keys = frozenset(_keys_from(root, set(map(id, preset_nodes))))
    given = frozenset(_keys_below(root))
    return build(root, (model,), model), [folder for folder in folders if folder != PRESETS], preset_keys, given


def given_keys(model: type[M], source: Path | Mapping[str, Any], overrides: Sequence[str]) -> frozenset[str]:
    """Return the dotted keys, of sections too, that a config, those that it extends, or the overrides name."""
    root, _, _ = _merged(model, source, overrides, "config")
    return frozenset(_keys_below(root))


def _keys_below(node: Node) -> Iterator[str]:
    for child in node.children.values():
        yield dotted(child.key)
        yield from _keys_below(child)


def _merged(
    model: type[M], source: Path | Mapping[str, Any], overrides: Sequence[str], origin: str
) -> tuple[Node, list[Path], list[Node]]:
    """Return the tree of a config with its overrides, the folders of its files, and the nodes that presets gave."""
    root = Node((), {}, str(source) if isinstance(source, Path) else origin)
    folders: list[Path] = []
    preset_nodes: list[Node] = []

    def add(nodes: list[Node], chain: list[Path]) -> None:
        """Merge a config after those that it extends. `chain` is the files that led to it, ending with its own."""
        folder = chain[-1].parent if chain else Path()
        for base in _bases(nodes):
            path = _find_base(base, folder, chain)
            if len(chain) + len(folders) >= MAX_FILES:
                base.refuse(f"leads to more than {MAX_FILES} files, which is the limit.")
            add(parse_file(path), [*chain, path])
        merge_layer(root, (node for node in nodes[1:] if node.key[0] != "extends"), model, preset_nodes)
        folders.insert(0, folder)
        preset_nodes.extend(nodes if folder == PRESETS else ())

    if isinstance(source, Path):
        add(parse_file(source), [source.expanduser()])
    else:
        add(list(from_data(source, origin)), [])
    for override in overrides:
        merge_layer(root, parse_override(override), model, preset_nodes)
    return root, folders, preset_nodes


def _keys_from(node: Node, sources: set[int]) -> list[str]:
    """Return the keys at and below `node` whose whole value is made of the nodes with these ids."""
    below = [key for child in node.children.values() for key in _keys_from(child, sources)]
    whole = id(node) in sources and all(dotted(child.key) in below for child in node.children.values())
    return [*below, dotted(node.key)] if whole else below


def _bases(nodes: list[Node]) -> list[Node]:
    """Return the names under a config's `extends`."""
    if not isinstance(nodes[0].value, dict):
        nodes[0].refuse(f"must hold `key: value` lines, but it is {nodes[0]}.")
    top, *rest = [node for node in nodes if node.key[:1] == ("extends",)] or [Node((), None, "")]
    if again := [node for node in rest if node.key == top.key]:
        again[0].refuse("is given twice. Write a list.")
    return rest if top.value is None or isinstance(top.value, list) else [top]


def _find_base(base: Node, folder: Path, chain: list[Path]) -> Path:
    if not base.text:
        base.refuse(f"must name a file or a preset, or be a list of those, not {base}.")
    try:
        path = find_config(base.text, folder)
    except InputError as error:
        raise InputError(f"{base.place}: {error}") from None
    if any(os.path.samefile(path, earlier) for earlier in chain):
        circle = " → ".join(map(str, (*chain, path)))
        hint = f" For the preset, write {path.stem}." if (PRESETS / path.name).exists() else ""
        raise InputError(f"{base.place}: The configs extend each other in a circle: {circle}.{hint}")
    return path


def dump(config: BaseModel) -> str:
    """Return YAML with every setting, which `read_config` reads back equal."""
    root, *nodes = from_data(config, "config")
    merge(root, nodes, Any)
    try:
        return yaml.dump(build(root, (Any,), Any), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    except yaml.representer.RepresenterError as error:
        raise InputError(
            f"The config holds a {type(error.args[-1]).__name__}, which YAML cannot. Use numbers, text, "
            "lists and dicts, and pass other objects to gymnasium.register."
        ) from None


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        """Quote whatever `read_scalar` would not read as text, or an editor's clean-up would change."""
        plain = isinstance(read_scalar(text), str) and text.isprintable() and text[0] not in "“„‘" and text != "<<"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')

    def represent_items(self, items: list[Any]) -> yaml.Node:
        on_one_line = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=on_one_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)
