"""Which files of a user's folder go to a cluster."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distreplay.errors import InputError
from distreplay.machine import format_bytes
from distreplay.runtime.ray.joining import in_job

MAX_BYTES, MAX_FILES = 100_000_000, 10_000
_MARKS = ("pyvenv.cfg", "conda-meta", ".lock", "best.safetensors")  # files that mark an environment or a run

log = logging.getLogger(__name__)


@contextlib.contextmanager
def runtime_env(code: Path | None) -> Iterator[dict[str, Any] | None]:
    """Yield the runtime env that gives a run's actors a copy of `code` to work in, or None to send nothing."""
    with tempfile.TemporaryDirectory() as folder:
        found = None
        if code and code.is_dir() and not in_job():
            try:
                copy_code(code, Path(folder))
                found = {"working_dir": folder}
            except InputError as error:
                log.warning("%s It is not sent, so the run needs its code installed on every node.", error)
        yield found


def copy_code(code: Path, folder: Path) -> None:
    """Copy the files to send into `folder`. Given `code` itself, Ray would drop whatever a .gitignore there names."""
    for file in check_size(code):
        target = folder / file.relative_to(code)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)


def check_size(*paths: Path) -> list[Path]:
    """List the files to send from these files and folders. Raise as soon as they are too many or too large."""
    files, size = dict[str, Path](), 0
    for path in paths:
        for file in _walk(path) if path.is_dir() else [path]:
            if (name := os.path.abspath(file)) not in files:
                files[name] = file
                size += file.stat().st_size
            if size > MAX_BYTES or len(files) > MAX_FILES:
                raise InputError(
                    f"{path} is too large to send to the cluster: the limit is {format_bytes(MAX_BYTES)} and "
                    f"{MAX_FILES:,} files in all. Keep the config and its code in a folder of their own, and put "
                    "large data on the cluster."
                )
    return list(files.values())


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files to send. Hidden files (often secrets), environments, runs, caches and link loops are left out."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or not os.access(path, os.R_OK):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
            yield from () if any((path / mark).exists() for mark in _MARKS) else _walk(path)
