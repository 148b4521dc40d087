"""Naming the entries of an env's info by text, as `run.track` and `replay.info` do."""

from collections.abc import Mapping
from enum import Enum
from typing import Any


def with_text_keys(info: Mapping[Any, Any]) -> Any:
    """Return the info with text for every key: "3" for 3, and its value for an Enum. If both are there, text wins.

    A vector env's `_KEY`, which says which envs gave `KEY`, follows its entry.
    """
    for key in info:  # this runs at each step, and a generator would be slower
        if type(key) is not str:
            break
    else:
        return info
    named = {key: value for key, value in info.items() if type(key) is str}
    for key, value in info.items():
        name = str(key.value if isinstance(key, Enum) else key)
        if name not in named:
            named[name] = value
            if f"_{key}" in named:
                named[f"_{name}"] = named.pop(f"_{key}")
    return named
