"""Files that survive a crash: synced data with checksums, and manifests that appear whole or not at all."""

import contextlib
import fnmatch
import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from distreplay.core.errors import CorruptError, InputError, Unreadable

RETRY_SECONDS = (0.02, 0.2, 1.0)  # the pauses between the tries of a read

T = TypeVar("T")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "distreplay")


def retried(path: Path, read: Callable[[], T]) -> T:
    """Call `read`, which opens `path` anew, and call it again if the system fails, as a network file system may.

    Raises CorruptError if there is no such file, and Unreadable if every try fails.
    """
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            return read()
        except (FileNotFoundError, NotADirectoryError):
            raise CorruptError(f"{path} is missing.") from None
        except IsADirectoryError:
            raise CorruptError(f"{path} is a folder, not a file.") from None
        except OSError as error:
            if not pauses:
                raise Unreadable(
                    f"{path} cannot be read: {error.strerror or error}. It may be sound, and is left as it is. "
                    "Check its disk or mount and its permissions, and try again."
                ) from None
            time.sleep(pauses.pop(0))


def read_bytes(path: Path) -> bytes:
    """Return a file's content. Raises CorruptError if it is missing, and Unreadable if it cannot be read."""
    return retried(path, path.read_bytes)


def exists(path: Path) -> bool:
    """Like `os.path.exists`, but raises Unreadable where the system cannot tell."""
    try:
        retried(path, path.stat)
    except CorruptError:
        return False
    return True


def list_folder(folder: Path, pattern: str = "*") -> list[Path]:
    """Return the sorted paths in a folder whose names match, hidden ones too; or none if there is no such folder.

    Raises Unreadable where `Path.glob` would pass over an error.
    """
    try:
        names = retried(folder, lambda: os.listdir(folder))
    except CorruptError:
        return []
    return [folder / name for name in sorted(fnmatch.filter(names, pattern))]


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
    path = _named_by(folder, entry)

    def measure() -> tuple[int, str]:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            return file.tell(), digest.hexdigest()

    _compare(path, entry, *retried(path, measure))
    return path


def read_verified(folder: Path, entry: Mapping[str, Any]) -> bytes:
    """Return the content of the file that a manifest's entry names, after the checks of `verify`."""
    path = _named_by(folder, entry)
    data = read_bytes(path)
    _compare(path, entry, len(data), hashlib.sha256(data).hexdigest())
    return data


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file atomically: after a crash, or if two processes write it at once, it holds one whole version."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        write_data(scratch, [data])
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        scratch.unlink(missing_ok=True)
    sync_folder(path.parent)


def move_aside(path: Path, folder: Path) -> Path:
    """Move a file or a folder into `folder`, which is made if need be, and return its new path.

    Nothing is overwritten: if `eval.csv` is taken, the file becomes `eval.2.csv`, and so on.
    """
    is_folder = path.is_dir() and not path.is_symlink()
    path.lstat()  # so that nothing is made for a path that is missing
    make_synced_folder(folder)
    for count in itertools.count(1):
        target = folder / (f"{path.stem}.{count}{path.suffix}" if count > 1 else path.name)
        if is_folder and not os.path.lexists(target):
            break
        if not is_folder and _reserve(target):
            break
    shutil.move(path, target)
    sync_folder(folder)
    sync_folder(path.parent)
    return target


def copy_aside(path: Path, data: bytes, folder: Path) -> Path:
    """Keep a file's content under its name in `folder`, as `move_aside` would, while the file itself stays."""
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        replace_file(Path(scratch, path.name), data)
        return move_aside(Path(scratch, path.name), folder)


def make_synced_folder(folder: Path) -> None:
    """Make a folder and its parents, so that they outlast a power cut."""
    if not folder.is_dir():
        make_synced_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sealed(content: bytes, label: str) -> bytes:
    """Return the content of a cache's file, followed by a checksum of it and of a label that says what it is for."""
    return content + hashlib.sha256(label.encode() + content).digest()


def unsealed(data: bytes, label: str) -> bytes | None:
    """Return the content that was `sealed` with this label, or None if the data is anything else."""
    content = data[: -hashlib.sha256().digest_size]
    return content if sealed(content, label) == data else None


def is_uri(location: str | os.PathLike[str]) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", os.fspath(location)))


def has_password(uri: str) -> bool:
    """Whether a URI starts with `user:password@`. Unlike `urlsplit`, this allows for a slash in it, as AWS's have."""
    return bool(re.match(r"[^/]*//[^/:]*:(?![0-9]+/).*@", uri))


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
    data = read_bytes(path)
    try:
        body = json.loads(data)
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


def _named_by(folder: Path, entry: Mapping[str, Any]) -> Path:
    path = folder / entry["file"]
    if path.name != entry["file"]:
        raise CorruptError(f"A manifest names {entry['file']!r}, which is outside {folder}.")
    return path


def _compare(path: Path, entry: Mapping[str, Any], size: int, sha256: str) -> None:
    if size != entry["bytes"]:
        raise CorruptError(f"{path} has {size:,} bytes, but {entry['bytes']:,} were saved.")
    if sha256 != entry["sha256"]:
        raise CorruptError(f"{path} is corrupt: its checksum is not the one saved.")


def _reserve(path: Path) -> bool:
    """Create an empty file, and return False if the name is taken."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _checksum(body: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be saved in a manifest.")
