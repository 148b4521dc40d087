"""The files that a run reads once, at its start. They are told apart by content, as a job's copies have new paths."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy

from distreplay.checkpoint.folder import RunFolder
from distreplay.config.schema import Config
from distreplay.core.files import is_uri, read_bytes
from distreplay.core.weights import PARSE_ERRORS

HEAD_BYTES = 2**16  # of each of a dataset's files, which go into its fingerprint


class Source(NamedTuple):
    path: str
    fingerprint: str | None  # None: it is not known


def paths_of(config: Config) -> dict[str, str]:
    """Return the path or URI of any demonstrations, reward, prior and first weights, by key."""
    paths = {
        "demos.path": config.demos.path if config.demos else None,
        "reward.path": config.reward.path if config.reward else None,
        "agent.prior.path": config.prior.path if config.prior else None,
        "run.init_from": config.run.init_from,
    }
    return {key: str(path) for key, path in paths.items() if path}


def own_copies(folder: RunFolder) -> dict[str, Path]:
    """Return where a run keeps its own copies, by the key that named each original."""
    return {"reward.path": folder.reward, "agent.prior.path": folder.prior}


def fingerprint(key: str, location: str | Path) -> str | None:
    """Return a hash of what a setting names, which a copy shares. None if there is nothing to read on this machine."""
    if is_uri(location):
        return None
    path = Path(location)
    if key == "demos.path":
        return _of_dataset(path) if os.path.isdir(path) else None
    if os.path.isdir(path):
        path = RunFolder(path).best
    return _of_weights(path) if os.path.isfile(path) else None


def _of_weights(path: Path) -> str:
    """Only the arrays count, as a run's own copy may be in a newer format than the original."""
    data = read_bytes(path)
    try:
        arrays = safetensors.numpy.load(data)
    except PARSE_ERRORS:
        return hashlib.sha256(data).hexdigest()
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _of_dataset(folder: Path) -> str | None:
    """Hash the size and the start of each data file, so that a dataset of any size takes little time."""
    digest = hashlib.sha256()
    try:
        for path in sorted(folder.rglob("[!.]*")):
            if path.is_file():
                with path.open("rb") as file:
                    digest.update(f"{path.stat().st_size}:".encode() + file.read(HEAD_BYTES))
    except OSError:  # such as a live run's folder, whose files come and go
        return None
    return digest.hexdigest()
