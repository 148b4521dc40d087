"""The code and files of the user's own that a config names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distreplay.imports import has_module, own_file

if TYPE_CHECKING:
    from distreplay.config.schema import Config


def data_paths(config: Config) -> dict[str, Path]:
    """By key."""
    sections = {"demos.path": config.demos, "reward.path": config.reward, "agent.prior.path": config.prior}
    return {key: section.path for key, section in sections.items() if section}


def with_data_paths(config: Config, paths: dict[str, Path]) -> Config:
    new: dict[str, Any] = {key.split(".")[0]: {"path": path} for key, path in paths.items()}
    if "agent" in new and config.prior:
        new["agent"] = {"prior": replace(config.prior, **new["agent"])}
    return config.with_settings(**new)


def beside(config: Config, folders: Sequence[Path]) -> Config:
    """Find in `folders` the data that the working folder lacks, and settle `run.code`."""
    paths = {
        key: next(filter(os.path.exists, (path, *(folder / path for folder in folders))), path)
        for key, path in data_paths(config).items()
    }
    config = with_data_paths(config, paths)
    if config.run.code is None:
        texts = list(_texts((config.env, config.agent, config.reward)))
        packages = {text.partition(":")[0].partition(".")[0] for text in texts if ":" in text}
        for folder in (*folders, Path()):
            if any(own_file(text, folder) for text in texts) or any(has_module(folder, name) for name in packages):
                return config.with_settings(run={"code": folder})
    return config


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif is_dataclass(value):
        yield from _texts([getattr(value, item.name) for item in fields(value)])
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
