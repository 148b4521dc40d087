"""Finds the user's own data files and code that a config names."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from distreplay.agents.networks.settings import MODEL_CONFIG, MODEL_WEIGHTS
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri
from distreplay.core.imports import has_module, own_file

M = TypeVar("M", bound=BaseModel)
DATA_KEYS = ("demos.path", "reward.path", "agent.prior.path")
MODEL_FILES = MODEL_CONFIG, MODEL_WEIGHTS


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


def code_sections(config: Any) -> list[Any]:
    """Return the settings that may name the user's code."""
    hindsight = config.replay.hindsight
    goal_functions = [hindsight.compute_reward, hindsight.compute_terminated] if hindsight else []
    envs = [config.env, config.eval_env]
    models = {one.model: [f"{one.model}/{name}" for name in MODEL_FILES] for one in config.agent.pretrained}
    return [*envs, config.agent, config.reward, config.demos and config.demos.map, *goal_functions, models]


def find_code(sections: Sequence[Any], folders: Sequence[Path]) -> Path | None:
    """Return the first of `folders` that holds a module or a file which the sections name."""
    texts = list(_texts(sections))
    packages = {text.partition(":")[0].partition(".")[0] for text in texts if ":" in text}
    for folder in folders:
        if any(own_file(text, folder) for text in texts) or any(has_module(folder, name) for name in packages):
            return folder
    return None


def named_paths(config: Any, code: Path) -> set[Path]:
    """Return the files and folders in `code` that the config names for the user's code, relative to `code`.

    Those are its modules, its arguments at any depth, and all that `run.include` matches. A choice such as
    `agent.name: sac` names no folder.
    """
    sections = code_sections(config)
    texts = list(_texts(sections, arguments_only=True))
    for text in _texts(sections):
        texts += _module_files(text, code)
    for pattern in config.run.include:
        texts += _included(pattern, code)
    return {path for text in texts if (path := path_within(text, code))}


def path_within(path: str | Path, folder: Path) -> Path | None:
    """Return a path as one relative to `folder`, if it names something that is in there. Links are not followed."""
    for base in (folder.absolute(), folder.resolve()):
        full = Path(os.path.normpath(base / path))
        if full != base and full.is_relative_to(base) and os.path.exists(full):
            return full.relative_to(base)
    return None


def _included(pattern: str, code: Path) -> list[str]:
    """List what an entry of `run.include` matches, with all that is in those folders."""
    matches = [pattern] if path_within(pattern, code) else glob.glob(pattern, root_dir=code, recursive=True)
    if not any(path_within(match, code) for match in matches):
        raise InputError(f"run.include has {pattern!r}, which names nothing in {code.absolute()}.")
    for match in list(matches):
        matches += glob.glob(f"{glob.escape(match)}/**", root_dir=code, recursive=True)
    return matches


def _module_files(text: str, code: Path) -> list[str]:
    """For `a.b:name`, list the files that may be the module `a.b` or the `__init__.py` of a package above it."""
    module, colon, _ = text.strip().partition(":")
    parts = module.split(".")
    if not colon or not all(part.isidentifier() for part in parts):
        return []
    packages = ["/".join([*parts[: count + 1], "__init__.py"]) for count in range(len(parts))]
    stem = "/".join(parts)
    return [*packages, f"{stem}.py", f"{stem}.so", *glob.glob(f"{stem}.*.so", root_dir=code)]


def _replace(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    new = {name: _replace(getattr(section, name), rest, value) if rest else value}
    return section.model_copy(update=new) if isinstance(section, BaseModel) else replace(section, **new)


def _texts(value: Any, arguments_only: bool = False) -> Iterator[str]:
    """Yield the text in settings at any depth; with `arguments_only`, just that within free-form mappings."""
    if isinstance(value, str) and not arguments_only:
        yield value
    elif isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif is_dataclass(value):
        yield from _texts([getattr(value, item.name) for item in fields(value)], arguments_only)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _texts(part, arguments_only)
