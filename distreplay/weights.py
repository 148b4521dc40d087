"""A safetensors file of an agent or a reward, with a checksum and all that is needed to rebuild it in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from distreplay.errors import CorruptError
from distreplay.files import newer_format

VERSION = 1
META_KEY = "distreplay.agent"
READ_ERRORS = safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError


def pack_weights(arrays: Mapping[str, np.ndarray], about: Mapping[str, Any], key: str = META_KEY) -> bytes:
    meta = {"version": VERSION, "sha256": _digest(arrays), **about}
    return safetensors.numpy.save(dict(arrays), {key: json.dumps(meta, default=lambda x: x.tolist())})


def read_safetensors(path: str | Path, key: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read a file's arrays, and the JSON under `key` in its metadata. Raises one of READ_ERRORS for a bad file."""
    with safetensors.safe_open(path, framework="numpy") as file:
        about, names = json.loads((file.metadata() or {})[key]), file.keys()
        return {name: file.get_tensor(name) for name in names}, about


def read_weights(path: Path, key: str = META_KEY) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        arrays, about = read_safetensors(path, key)
        version = int(about["version"])
    except READ_ERRORS as error:
        raise CorruptError(f"{path} is cut short, corrupt, or not a {key} file: {error}") from None
    if version > VERSION:
        raise newer_format(path, version, VERSION)
    if about.get("sha256") != _digest(arrays):
        raise CorruptError(f"{path} is corrupt: its checksum is not the one saved.")
    return arrays, about


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
