"""Which files of a user's folder go to a cluster."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distreplay.errors import InputError
from distreplay.machine import format_bytes
from distreplay.runtime.ray.joining import in_job

MAX_BYTES, MAX_FILES = 100_000_000, 10_000
_MARKS = ("pyvenv.cfg", "conda-meta", ".lock", "best.safetensors")  # files that mark an environment or a run

log = logging.getLogger(__name__)


def runtime_env(code: Path | None) -> dict[str, Any] | None:
    """Return the runtime env that makes `code` the working folder of a run's actors, or None to send nothing."""
    if not code or not code.is_dir() or in_job():
        return None
    try:
        check_size(code)
    except InputError as error:
        log.warning("%s It is not sent, so the run needs its code installed on every node.", error)
        return None
    return {"working_dir": str(code), "excludes": excludes(code)}


def check_size(*paths: Path) -> list[Path]:
    """List the files to send from these files and folders. Raise as soon as they are too many or too large."""
    files, size = dict[str, Path](), 0
    for path in paths:
        for file, shipped in _walk(path) if path.is_dir() else [(path, True)]:
            if shipped and (name := os.path.abspath(file)) not in files:
                files[name] = file
                size += file.stat().st_size
            if size > MAX_BYTES or len(files) > MAX_FILES:
                raise InputError(
                    f"{path} is too large to send to the cluster: the limit is {format_bytes(MAX_BYTES)} and "
                    f"{MAX_FILES:,} files in all. Keep the config and its code in a folder of their own, and put "
                    "large data on the cluster."
                )
    return list(files.values())


def excludes(folder: Path) -> list[str]:
    """List what stays behind in `folder`, as patterns for the `excludes` of Ray's runtime env."""
    escapes = str.maketrans({char: "\\" + char for char in "\\*?[ "})
    return [f"/{path.relative_to(folder)}".translate(escapes) for path, shipped in _walk(folder) if not shipped]


def _walk(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each path, and whether it is sent. Hidden files (often secrets), environments, runs and caches are not."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or not os.access(path, os.R_OK):
            yield path, False
        elif not path.is_dir():
            yield path, path.is_file()
        elif any((path / mark).exists() for mark in _MARKS) or folder.resolve().is_relative_to(path.resolve()):
            yield path, False
        else:
            yield from _walk(path)
