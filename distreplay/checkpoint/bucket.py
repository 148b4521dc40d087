"""A bucket as the mirror of a folder, and the lease that keeps it to one run."""

import contextlib
import json
import math
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from distreplay.core import files
from distreplay.core.errors import InputError, RunError

LEASE, LEASE_BYTES = ".lease", 512
BEAT_SECONDS, LEASE_SECONDS = 3.0, 15.0


class Bucket:
    """Files are named by their path below the URI. Its methods raise OSError when the store does not answer."""

    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/")
        self._system, self._root = _open(self.uri)

    def sizes(self) -> dict[str, int]:
        from pyarrow import fs

        found = self._system.get_file_info(fs.FileSelector(self._root, allow_not_found=True, recursive=True))
        sizes = {info.path.removeprefix(self._root + "/"): info.size for info in found if info.is_file}
        # A key may hold anything, and must not lead out of the local folder.
        return {name: size for name, size in sizes.items() if not {"..", "/"} & set(PurePosixPath(name).parts)}

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._system.open_input_stream(self._at(name), None) as file:
            return file.read()
        return None

    def write(self, name: str, data: bytes) -> None:
        if self._system.type_name != "local":  # an object appears whole, or not at all
            with self._system.open_output_stream(self._at(name), None) as file:
                file.write(data)
            return
        path = Path(self._at(name))
        files.make_synced_folder(path.parent)
        files.replace_file(path, data)

    def download(self, names: Iterable[str], folder: Path) -> list[str]:
        """Copy files into a folder, each whole or not at all. Returns those that a live run had not removed by then."""
        return [name for name in names if self._download_patiently(name, folder / name)]

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.delete_file(self._at(name))

    def remove_folder(self, name: str) -> None:
        """Remove a folder with its files. Removing only those would leave an empty one, or in S3 a marker of it."""
        with contextlib.suppress(FileNotFoundError):
            self._system.delete_dir(self._at(name))

    def checked(self, call: Callable[[], Any]) -> Any:
        """Make a call, and raise InputError if it fails: before a run, that means a wrong address or credentials."""
        try:
            return call()
        except OSError as error:
            raise InputError(
                f"Cannot use {self.uri}: {error} Check the bucket's name, the credentials and the endpoint."
            ) from None

    def _download_patiently(self, name: str, path: Path) -> bool:
        for pause in files.RETRY_SECONDS:
            try:
                return self._download(name, path)
            except OSError:
                time.sleep(pause)
        return self._download(name, path)

    def _download(self, name: str, path: Path) -> bool:
        try:
            source = self._system.open_input_file(self._at(name))
        except FileNotFoundError:
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".{path.name}.part")
        with source, scratch.open("wb") as target:
            shutil.copyfileobj(source, target, 16_000_000)
            if target.tell() < source.size():
                raise OSError(f"The download of {name} ended after {target.tell():,} of {source.size():,} bytes.")
        scratch.replace(path)
        return True

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"


class LeaseLost(RunError):
    """`holder` has the lease now. If that is None, it was removed, or another process took and released it."""

    def __init__(self, uri: str, holder: str | None) -> None:
        taken = f"has been taken over by {holder}" if holder else "was removed, or taken over by another process"
        super().__init__(f"{uri} {taken}, so this one saves no more there.")
        self._uri = uri
        self.holder = holder

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._uri, self.holder)


class Lease:
    """A lock on a bucket. Its holder rewrites a small file every few seconds, and another run watches for changes."""

    def __init__(self, bucket: Bucket) -> None:
        self.id = secrets.token_hex(8)
        self._bucket = bucket
        self._renewals = 0
        self._checked_at = -math.inf
        self._lost = False
        self._lost_to: str | None = None
        self._watched: bytes | None = None  # another's lease as it was last read
        self._watched_since = 0.0

    def may_be_held(self) -> bool:
        """Whether there is a lease, and these calls have not yet seen it stay the same for LEASE_SECONDS."""
        lease = self._bucket.read(LEASE)
        if lease != self._watched:
            self._watched = lease
            self._watched_since = time.monotonic()
        return lease is not None and time.monotonic() - self._watched_since < LEASE_SECONDS

    def take(self) -> str | None:
        """Take the lease, or raise InputError if it is held. Returns the id of the one that a dead process left."""
        if self.may_be_held():
            print(f"Waiting {LEASE_SECONDS:g} s to see whether the last run in {self._bucket.uri} lives.", flush=True)
            first = self._watched
            while self.may_be_held():
                if self._watched != first:
                    holder = _field(self._watched, "holder") or "another process"
                    raise InputError(f"{self._bucket.uri} is in use by {holder}. Stop that run, or wait for it.")
                time.sleep(min(1, LEASE_SECONDS))
        self._write()
        return _field(self._watched, "id")

    def check(self, trusted_seconds: float = 0) -> None:
        """Raise LeaseLost unless this process has the lease, or had it at most `trusted_seconds` ago."""
        now = time.monotonic()
        if not self._lost and now - self._checked_at >= trusted_seconds:
            lease = self._bucket.read(LEASE)
            if self.id.encode() in (lease or b""):
                self._checked_at = now
            else:
                self._lost_to = _field(lease, "holder")
                self._lost = True
        if self._lost:
            raise LeaseLost(self._bucket.uri, self._lost_to)

    def renew(self) -> None:
        self.check()
        self._write()

    def release(self) -> None:
        self.check()
        self._bucket.remove(LEASE)

    def _write(self) -> None:
        self._renewals += 1
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        lease = json.dumps({"holder": holder, "id": self.id, "beats": self._renewals})
        # A read asks for the size first, so one during a renewal would otherwise get a part of the new lease.
        self._bucket.write(LEASE, lease.ljust(LEASE_BYTES).encode())


def _field(lease: bytes | None, name: str) -> str | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(lease or b"")[name])
    return None


def _open(uri: str) -> tuple[Any, str]:
    parts = urlsplit(uri)
    if files.has_password(uri) or parse_qsl(parts.query):
        raise InputError(
            "A bucket's URI is written to logs and configs, so it takes no credentials or options: write "
            f"{parts.scheme}://BUCKET/PATH, and set the store's own environment variables."
        )
    try:
        from pyarrow import ArrowException, fs
    except ImportError:
        raise InputError(f'{uri} needs pyarrow, from the cluster extra. Run `pip install ".[cluster]"`.') from None
    root = uri.partition("://")[2]
    try:
        if parts.scheme == "file":
            return fs.LocalFileSystem(), root
        if parts.scheme != "s3":
            return fs.FileSystem.from_uri(uri)
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(parts.netloc))
        system = fs.S3FileSystem(
            region=region,
            endpoint_override=endpoint,
            connect_timeout=5,
            request_timeout=30,
            allow_delayed_open=True,  # a small file is then one request, where a multipart upload is three
            background_writes=False,  # or the parts of a large checkpoint fill the threads that the journal needs
        )
        return system, root
    except (ArrowException, OSError) as error:
        raise InputError(f"Cannot open {uri}: {error}. Write a folder, s3://bucket/path or gs://bucket/path.") from None
