"""Any key of an observation or an info as a name in an HDF5 file, where a slash or a lone dot is a path.

Only such a key changes, as in a URL: `/odom/speed` is written as `%2Fodom%2Fspeed`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from distreplay.core.spaces import Space, key_name

EMPTY = "%FF"  # stands for the empty key, as no text has that byte
_UNSAFE = r"[/\0\ud800-\udfff]"

Rename = Callable[[Any], str]


def escape(key: Any) -> str:
    name = key_name(key)
    if name in ("", "."):
        return "%2E" if name else EMPTY
    if not re.search(f"{_UNSAFE}|%[0-9A-Fa-f]{{2}}", name):
        return name
    return re.sub(f"{_UNSAFE}|%", lambda found: quote(found[0], safe="", errors="surrogatepass"), name)


def unescape(name: str) -> str:
    return "" if name == EMPTY else unquote(name, errors="surrogatepass")


def renamed(value: Any, rename: Rename) -> Any:
    """Return a nested value with other keys in its dicts."""
    if isinstance(value, Mapping):
        return {rename(key): renamed(part, rename) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(renamed(part, rename) for part in value)
    return value


def renamed_space(space: Space, rename: Rename) -> Space:
    def visit(node: dict[str, Any] | None) -> dict[str, Any] | None:
        if node is None or "items" not in node:
            return node
        items = [[rename(key) if node["kind"] == "dict" else key, visit(child)] for key, child in node["items"]]
        return {**node, "items": items}

    return Space(visit(space.tree) or {}, space.root)
