"""A safetensors file of an agent or a reward, with a checksum and all that is needed to rebuild it in its metadata."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from distreplay.errors import CorruptError, InputError

VERSION = 1
META_KEY = "distreplay.agent"


def pack_weights(arrays: Mapping[str, np.ndarray], about: Mapping[str, Any], key: str = META_KEY) -> bytes:
    meta = {"version": VERSION, "sha256": _digest(arrays), **about}
    return safetensors.numpy.save(dict(arrays), {key: json.dumps(meta, default=lambda x: x.tolist())})


def read_weights(path: Path, key: str = META_KEY) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            about = json.loads((file.metadata() or {})[key])
            version, names = int(about["version"]), file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise CorruptError(f"{path} is cut short, corrupt, or not a {key} file: {error}") from None
    if version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this distreplay reads up to {VERSION}. Upgrade distreplay."
        )
    if about.get("sha256") != _digest(arrays):
        raise CorruptError(f"{path} is corrupt: its checksum is not the one saved.")
    return arrays, about


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
