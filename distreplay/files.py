"""Files that survive a crash: synced data with checksums, and manifests that appear whole or not at all."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from distreplay.errors import CorruptError, InputError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "distreplay")


def write_data(path: Path, parts: Iterable[Any]) -> dict[str, Any]:
    """Write some buffers to a file and sync it. Returns the file's entry for a manifest."""
    digest, size = hashlib.sha256(), 0
    try:
        with path.open("wb") as file:
            for part in parts:
                digest.update(part)
                size += file.write(part)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        path.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    return {"file": path.name, "bytes": size, "sha256": digest.hexdigest()}


def verify(folder: Path, entry: Mapping[str, Any]) -> Path:
    """Check the size and checksum of the file that a manifest's entry names, and return its path."""
    path = folder / entry["file"]
    if path.name != entry["file"]:
        raise CorruptError(f"A manifest names {entry['file']!r}, which is outside {folder}.")
    try:
        if (size := path.stat().st_size) != entry["bytes"]:
            raise CorruptError(f"{path} has {size:,} bytes, but {entry['bytes']:,} were saved.")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != entry["sha256"]:
                raise CorruptError(f"{path} is corrupt: its checksum is not the one saved.")
    except OSError as error:
        raise CorruptError(f"{path} cannot be read: {error.strerror}.") from None
    return path


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file atomically: after a crash it holds either the old data or the new."""
    scratch = path.with_name(f".{path.name}.part")
    write_data(scratch, [data])
    scratch.replace(path)
    sync_folder(path.parent)


def is_uri(location: str | os.PathLike[str]) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", os.fspath(location)))


def make_folder(folder: Path) -> Path:
    """Make a folder that the user named, and raise InputError if that fails."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Choose another path.") from None
    return folder


def refuse_existing(*paths: Path) -> None:
    for path in filter(os.path.lexists, paths):
        raise InputError(f"{path} exists. Remove it, or choose another path.")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty scratch folder, and rename it to `folder` if the block ends without an error."""
    refuse_existing(folder)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=make_folder(folder.absolute().parent))
    except OSError as error:
        raise InputError(f"Cannot write to {folder.absolute().parent}: {error.strerror}.") from None
    with scratch:
        yield (new := make_folder(Path(scratch.name, "new")))
        new.rename(folder)


def sync_folder(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def write_manifest(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    body = json.loads(json.dumps({"format": kind, "version": version, **content}, default=_plain))
    replace_file(path, json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode())


def read_manifest(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a manifest and check its kind and checksum. `version` is the newest that the caller can read."""
    try:
        body = json.loads(path.read_bytes())
    except OSError as error:
        raise CorruptError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise CorruptError(f"{path} is cut short or corrupt: it is not JSON.") from None
    if not isinstance(body, dict) or body.get("format") != kind or not isinstance(body.get("version"), int):
        raise CorruptError(f"{path} is not a {kind} manifest.")
    if body["version"] > version:
        raise newer_format(path, body["version"], version)
    if body.pop("checksum", None) != _checksum(body):
        raise CorruptError(f"{path} is corrupt: its checksum does not match its content.")
    return body


def newer_format(path: str | Path, found: int, newest: int) -> InputError:
    return InputError(
        f"{path} has format version {found}, and this distreplay reads up to {newest}. Upgrade distreplay."
    )


def _checksum(body: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be saved in a manifest.")
