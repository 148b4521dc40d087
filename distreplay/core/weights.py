"""A safetensors file of an agent or a reward, with a checksum and all that is needed to rebuild it in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from distreplay.core.errors import CorruptError
from distreplay.core.files import newer_format, read_bytes
from distreplay.core.format_2 import without_mask_guesser

VERSION = 1
META_KEY = "distreplay.agent"
PARSE_ERRORS = safetensors.SafetensorError, AttributeError, KeyError, RecursionError, TypeError, ValueError


def pack_weights(arrays: Mapping[str, np.ndarray], about: Mapping[str, Any], key: str = META_KEY) -> bytes:
    return pack_safetensors(arrays, {"version": VERSION, **about, "sha256": _digest(arrays)}, key)


def read_weights(path: Path, key: str = META_KEY) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return a file's arrays and metadata. Raises CorruptError if either has changed, and Unreadable if reads fail."""
    data = read_bytes(Path(path))
    try:
        arrays, about = unpack_safetensors(data, key)
        version = int(about["version"])
    except PARSE_ERRORS as error:
        raise CorruptError(f"{path} is cut short, corrupt, or not a {key} file: {error}") from None
    if version > VERSION:
        raise newer_format(path, version, VERSION)
    if about.get("sha256") != _digest(arrays) or not matches_checksum(arrays, about):
        raise CorruptError(f"{path} is corrupt: its checksum is not the one saved.")
    about.pop("checksum", None)
    return arrays, about


def read_agent(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read an agent's file of any version, as today's agent loads it."""
    arrays, about = read_weights(path)
    return without_mask_guesser(arrays, about), about


def pack_safetensors(arrays: Mapping[str, np.ndarray], about: Mapping[str, Any], key: str) -> bytes:
    """Return a file whose metadata has `about` as JSON under `key`, with a checksum of all that the file holds."""
    plain = json.loads(json.dumps(about, default=lambda value: value.tolist()))
    plain["checksum"] = _checksum(arrays, plain)
    return safetensors.numpy.save(dict(arrays), {key: json.dumps(plain)})


def unpack_safetensors(data: bytes, key: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return a file's arrays, and the JSON under `key` in its metadata. Raises one of PARSE_ERRORS for a bad file."""
    arrays = safetensors.numpy.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return dict(sorted(arrays.items())), json.loads(header.get("__metadata__", {})[key])


def matches_checksum(arrays: Mapping[str, np.ndarray], about: Mapping[str, Any]) -> bool:
    """Return whether a file is as `pack_safetensors` made it. One of version 0.3.0 or earlier has no such checksum."""
    return "checksum" not in about or about["checksum"] == _checksum(arrays, about)


def _checksum(arrays: Mapping[str, np.ndarray], about: Mapping[str, Any]) -> str:
    """Hash the metadata, and each array's name, dtype, shape and values."""
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    described = {name: value for name, value in about.items() if name != "checksum"}
    if "sha256" not in described:  # or else the metadata has the hash of the values already
        described["sha256"] = _digest(arrays)
    return hashlib.sha256(json.dumps([described, layout], sort_keys=True).encode()).hexdigest()


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
