"""`extends`: a config laid over others."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from distreplay.config.nodes import Node
from distreplay.config.parse import parse_file
from distreplay.config.presets import PRESETS, find_config
from distreplay.errors import InputError

KEY = "extends"
MAX_FILES = 16


def extended(root: Node, source: Path | None = None) -> tuple[Node, list[Path]]:
    """One tree of all the files' entries, each file in a layer above those that it extends.

    Also the files' folders, from the top layer down, but for the presets'.
    """
    layers: list[tuple[Node, Path]] = []
    _gather(root, [source] if source else [], source.parent if source else Path(), layers)
    entries = tuple(entry for n, (node, _) in enumerate(layers) for entry in _raised(node, n).entries or ())
    return replace(root, entries=entries), [folder for _, folder in reversed(layers) if folder != PRESETS]


def _gather(root: Node, chain: list[Path], folder: Path, layers: list[tuple[Node, Path]]) -> None:
    named = [entry.node for entry in root.entries or () if entry.path == (KEY,)]
    if len(named) > 1:
        named[1].refuse((KEY,), "is given twice. Write a list.")
    for base in (
        part for node in named if not node.is_null for part in ((node,) if node.items is None else node.items)
    ):
        if not base.is_scalar or not base.text:
            base.refuse((KEY,), f"must name a file or a preset, or be a list of those, not {base}.")
        try:
            path = find_config(base.text, folder)
        except InputError as error:
            raise InputError(f"{base.where}: {error}") from None
        if any(os.path.samefile(path, earlier) for earlier in chain):
            circle = " → ".join(map(str, (*chain, path)))
            hint = f" For the preset, write {path.stem}." if (PRESETS / path.name).exists() else ""
            raise InputError(f"{base.where}: The configs extend each other in a circle: {circle}.{hint}")
        if len(chain) + len(layers) >= MAX_FILES:
            base.refuse((KEY,), f"leads to more than {MAX_FILES} files, which is the limit.")
        _gather(parse_file(path), [*chain, path], path.parent, layers)
    layers.append((replace(root, entries=tuple(e for e in root.entries or () if e.path != (KEY,))), folder))


def _raised(node: Node, layer: int) -> Node:
    if not layer or not node.is_section:
        return node
    return replace(
        node, entries=tuple(e._replace(node=_raised(e.node, layer), layer=layer) for e in node.entries or ())
    )
