"""A bucket as the mirror of a folder, and the lease that keeps it to one run."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from distreplay.errors import InputError, RunError

LEASE = ".lease"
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
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(f".{path.name}.part").write_bytes(data)
        path.with_name(f".{path.name}.part").replace(path)

    def download(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            # A live run may remove an old checkpoint meanwhile.
            with (
                contextlib.suppress(FileNotFoundError),
                self._system.open_input_stream(self._at(name), None) as source,
                (folder / name).open("wb") as target,
            ):
                shutil.copyfileobj(source, target, 16_000_000)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.delete_file(self._at(name))

    def checked(self, call: Callable[[], Any]) -> Any:
        """Make a call, and raise InputError if it fails: before a run, that means a wrong address or credentials."""
        try:
            return call()
        except OSError as error:
            raise InputError(
                f"Cannot use {self.uri}: {error} Check the bucket's name, the credentials and the endpoint."
            ) from None

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"


class Lease:
    """A lock on a bucket. Its holder rewrites a small file every few seconds, and another run watches for changes."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._id, self._renewals = bucket, secrets.token_hex(8), 0
        self._lost_to: str | None = None

    def take(self) -> None:
        if (first := self._bucket.read(LEASE)) is not None:
            print(f"Waiting {LEASE_SECONDS:g} s to see whether the last run in {self._bucket.uri} lives.", flush=True)
            deadline = time.monotonic() + LEASE_SECONDS
            while time.monotonic() < deadline and (now := self._bucket.read(LEASE)) is not None:
                if now != first:
                    raise InputError(f"{self._bucket.uri} is in use by {_holder(now)}. Stop that run, or wait for it.")
                time.sleep(1)
        self._write()

    def check(self) -> None:
        """Raise RunError if another run has the lease, or has taken and released it."""
        if not self._lost_to and self._id.encode() not in (now := self._bucket.read(LEASE) or b""):
            self._lost_to = _holder(now)
        if self._lost_to:
            raise RunError(f"{self._bucket.uri} has been taken over by {self._lost_to}, so this run saves no more.")

    def renew(self) -> None:
        self.check()
        self._write()

    def release(self) -> None:
        self.check()
        self._bucket.remove(LEASE)

    def _write(self) -> None:
        self._renewals += 1
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._bucket.write(LEASE, json.dumps({"holder": holder, "id": self._id, "beats": self._renewals}).encode())


def _holder(lease: bytes) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(lease)["holder"])
    return "another process"


def _open(uri: str) -> tuple[Any, str]:
    parts = urlsplit(uri)
    if parts.password or parse_qsl(parts.query):
        raise InputError(
            f"A bucket's URI is written to logs and configs, so it takes no credentials or options: write "
            f"{parts.scheme}://{parts.hostname}{parts.path}, and set the store's own environment variables."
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
        return fs.S3FileSystem(region=region, endpoint_override=endpoint, connect_timeout=5, request_timeout=30), root
    except (ArrowException, OSError) as error:
        raise InputError(f"Cannot open {uri}: {error}. Write a folder, s3://bucket/path or gs://bucket/path.") from None
