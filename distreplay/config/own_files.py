"""Finds the user's own data files and code that a config names."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from distreplay.files import is_uri
from distreplay.imports import has_module, own_file

M = TypeVar("M", bound=BaseModel)
DATA_KEYS = ("demos.path", "reward.path", "agent.prior.path")


def data_paths(config: Any) -> dict[str, Path]:
    """Return the paths of any demonstrations, reward, prior and first weights, by key."""
    paths = {key: reduce(lambda part, name: getattr(part, name, None), key.split("."), config) for key in DATA_KEYS}
    if (source := config.run.init_from) and not is_uri(source):
        paths["run.init_from"] = Path(source)
    return {key: path for key, path in paths.items() if isinstance(path, Path)}


def with_data_paths(config: M, paths: dict[str, Path]) -> M:
    """Return a copy of the config with these paths, keyed as `data_paths` gives them."""
    values = {key: path if key in DATA_KEYS else str(path) for key, path in paths.items()}
    return reduce(lambda changed, key: _replace(changed, key, values[key]), values, config)


def find_data(path: Path, folders: Sequence[Path]) -> Path:
    """Look for a path in the working folder, then in `folders`. One that is in none is returned as it is."""
    return next(filter(os.path.exists, (path, *(folder / path for folder in folders))), path)


def find_code(sections: Sequence[Any], folders: Sequence[Path]) -> Path | None:
    """Return the first of `folders` that holds a module or a file which the sections name."""
    texts = list(_texts(sections))
    packages = {text.partition(":")[0].partition(".")[0] for text in texts if ":" in text}
    for folder in folders:
        if any(own_file(text, folder) for text in texts) or any(has_module(folder, name) for name in packages):
            return folder
    return None


def _replace(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    new = {name: _replace(getattr(section, name), rest, value) if rest else value}
    return section.model_copy(update=new) if isinstance(section, BaseModel) else replace(section, **new)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif is_dataclass(value):
        yield from _texts([getattr(value, item.name) for item in fields(value)])
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
