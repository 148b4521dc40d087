"""The code and files of the user's own that a config names."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distreplay.imports import own_file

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


def beside(config: Config, folder: Path) -> Config:
    """Find in `folder` the data that the working folder lacks, and settle `run.code`."""
    paths = data_paths(config).items()
    moved = {key: folder / path for key, path in paths if not os.path.exists(path) and os.path.exists(folder / path)}
    config = with_data_paths(config, moved)
    if config.run.code is None:
        texts = list(_texts((config.env, config.agent, config.reward)))
        for candidate in (folder, Path()):
            if any(own_file(text, candidate) or _is_module(text, candidate) for text in texts):
                return config.with_settings(run={"code": candidate})
    return config


def _is_module(text: str, folder: Path) -> bool:
    package = text.partition(":")[0].partition(".")[0]
    if ":" not in text or not package.isidentifier() or package == "distreplay":
        return False
    return (folder / f"{package}.py").is_file() or any((folder / package).glob("*.py"))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif is_dataclass(value):
        yield from _texts([getattr(value, item.name) for item in fields(value)])
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
