"""A run whose folder is a bucket. It works in a local copy, and a checkpoint counts once it is in the bucket."""

import contextlib
import hashlib
import logging
import os
import shlex
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from distreplay.checkpoint import local_copy
from distreplay.checkpoint.bucket import BEAT_SECONDS, LEASE, Bucket, Lease, LeaseLost
from distreplay.checkpoint.folder import ID, RunFolder
from distreplay.checkpoint.uploads import Uploads, is_aside, is_chunk, is_run_file
from distreplay.core.errors import InputError, RunError
from distreplay.core.files import cache_folder, exists, is_uri, read_bytes, replace_file
from distreplay.replay.journal.folder import ASIDE

LOG_SECONDS = 15.0  # between uploads of the events and scores
LAST_LEASE = ".last-lease"  # in the copy: the id of the lease under which it was last in use
LISTINGS = 4  # that a reader makes at most, while a live run drops the files that it has listed

log = logging.getLogger(__name__)


def run_folder(location: str | os.PathLike[str]) -> RunFolder:
    return MirroredFolder(str(location)) if is_uri(location) else RunFolder(location)


def runs_below(top: str) -> list[str]:
    """List the evaluated runs at a location, or at any depth below it."""
    if is_uri(top):
        bucket = Bucket(top)
        files = {f"{bucket.uri}/{name}" for name in bucket.checked(bucket.sizes)}
    else:
        files = {str(path) for name in ("eval.csv", ID) for path in RunFolder(top).path.glob(f"**/{name}")}
    asides = tuple(f"{name.removesuffix(ID)}{ASIDE}/" for name in files if name.endswith(f"/{ID}"))
    scores = [name for name in files if name.endswith("/eval.csv") and not name.startswith(asides)]
    if not scores:
        raise InputError(f"{top} holds no run that has been evaluated.")
    return sorted(name.removesuffix("/eval.csv") for name in scores)


@contextlib.contextmanager
def readable(location: str | os.PathLike[str], only: Sequence[str] = (), steps: bool = False) -> Iterator[RunFolder]:
    """Yield a run's folder on this machine.

    From a bucket, download the files in `only`, or else all but the replay's steps, or with `steps` those too.
    """
    folder = run_folder(location)
    folder.require_run()
    if not isinstance(folder, MirroredFolder):
        yield folder
        return
    bucket = folder.bucket

    def download(copy: Path) -> None:
        if only:
            bucket.download(only, copy)
            return
        have: set[str] = set()
        for _ in range(LISTINGS):
            wanted = {name for name in _needed(bucket.sizes()) if steps or not is_chunk(name)}
            have.update(bucket.download(sorted(wanted - have, key=is_chunk), copy))
            if have >= wanted:
                return

    with tempfile.TemporaryDirectory() as copy:
        bucket.checked(lambda: download(Path(copy)))
        yield RunFolder(copy)


class MirroredFolder(RunFolder):
    """If the run's objects are removed, or another run takes their place, the run goes on in its local copy alone."""

    def __init__(self, uri: str) -> None:
        self.bucket = Bucket(uri)
        super().__init__(cache_folder() / hashlib.sha256(self.bucket.uri.encode()).hexdigest()[:16])
        self._lease = Lease(self.bucket)
        self._uploads = Uploads(self, self.bucket, self._lease)
        self._left_bucket = False
        self._beats = _Repeated(lambda: self._attempt(self._lease.renew), BEAT_SECONDS, self.bucket.uri)
        self._logs = _Repeated(lambda: self._attempt(self._uploads.send_logs), LOG_SECONDS, self.bucket.uri)
        self._light_saves = _Repeated(self.upload, None, self.bucket.uri)

    @property
    def name(self) -> str:
        return str(self.path) if self._left_bucket else self.bucket.uri

    def holds(self, *paths: Path) -> bool:
        if self._left_bucket:
            return super().holds(*paths)
        there = {name.partition("/")[0] for name in self.bucket.checked(self.bucket.sizes)}
        return any(path.name in there for path in paths)

    def in_use(self) -> bool:
        """Whether a process may hold the bucket. A dead one on another machine shows only if this is asked again."""
        return super().in_use() or self.bucket.checked(self._lease.may_be_held)

    def __enter__(self) -> Self:
        self._wait_for_displaced_run()
        super().__enter__()
        try:
            earlier_lease = self.bucket.checked(self._lease.take)
            self._beats.start()
            self.bucket.checked(lambda: self._fill(earlier_lease))
        except BaseException:
            self._release()
            raise
        self._logs.start()
        self._light_saves.start()
        return self

    def upload(self) -> None:
        self._attempt(self._uploads.send_all)

    def upload_soon(self) -> None:
        self._light_saves.hurry()

    def upload_files(self, paths: Iterable[Path]) -> None:
        self._attempt(lambda: self._uploads.send(self._names(paths)))

    def delete_files(self, paths: Iterable[Path]) -> None:
        if not self._left_bucket:
            self._uploads.delete_soon(self._names(paths))

    def __exit__(self, *_: object) -> None:
        self._logs.stop()
        self._light_saves.stop()
        with self._moving:
            copy = self.path
            self._following = False  # the local copy is about to go
        try:
            self._attempt(self._uploads.send_logs)
            self._attempt(self._uploads.send_all)
        except (OSError, RunError) as error:
            kept = copy.rename(local_copy.free_path_beside(copy))
            way_on = f" To go on from them: distreplay resume {shlex.quote(str(kept))}" if self.id else ""
            raise RunError(
                f"The run's last files did not reach {self.name}, and are in {kept}. {error}{way_on}"
            ) from None
        else:
            if not self._left_bucket:
                local_copy.remove(copy)
        finally:
            self._release()

    def _wait_for_displaced_run(self) -> None:
        """A run on this machine whose objects were removed holds the local copy until its next beat."""
        deadline = time.monotonic() + 2 * BEAT_SECONDS
        while super().in_use() and time.monotonic() < deadline:
            if self.bucket.checked(lambda: self.bucket.read(LEASE)) is not None:
                return
            time.sleep(0.1)

    def _fill(self, earlier_lease: str | None) -> None:
        record = self.path / LAST_LEASE
        ahead = exists(record) and read_bytes(record).decode(errors="replace") == earlier_lease
        names = self.bucket.sizes()
        downloaded = local_copy.fill(self.path, self.bucket, _needed(names), ahead)
        replace_file(record, self._lease.id.encode())
        self._uploads.start(downloaded, names)

    def _names(self, paths: Iterable[Path]) -> list[str]:
        copy = self.path
        return [path.relative_to(copy).as_posix() for path in paths]

    def _attempt(self, job: Callable[[], None]) -> None:
        """Do a job in the bucket, unless that is no longer this run's."""
        if self._left_bucket:
            return
        try:
            job()
        except LeaseLost as loss:
            if not self._following or (loss.holder and self.bucket.read(ID) == f"{self.id}\n".encode()):
                raise  # the same run was resumed elsewhere, and must not go on twice
            self._leave_bucket()

    def _leave_bucket(self) -> None:
        with self._moving:
            if not self._left_bucket:
                self._path = self.path.rename(local_copy.free_path_beside(self.path))
                self._left_bucket = True
                log.warning(
                    "%s was removed, or another run has taken it. This run saves in %s.", self.bucket.uri, self._path
                )

    def _release(self) -> None:
        self._logs.stop()
        self._light_saves.stop()
        self._uploads.close()
        if self._beats.stop():
            with contextlib.suppress(OSError, RunError):
                self._lease.release()
        super().__exit__()


class _Repeated:
    """A thread that does a job in a bucket every so many seconds, and whenever it is hurried."""

    def __init__(self, job: Callable[[], None], seconds: float | None, uri: str) -> None:
        self._job = job
        self._seconds = seconds
        self._uri = uri
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        self._wake.set()

    def stop(self) -> bool:
        """Wait for the thread to end. Returns whether it was running."""
        thread = self._thread
        self._thread = None
        if thread:
            self._wake.set()
            thread.join()
        return thread is not None

    def _run(self) -> None:
        failing = False
        while self._thread:
            self._wake.wait(self._seconds)
            self._wake.clear()
            if not self._thread:
                return
            try:
                self._job()
                failing = False
            except (OSError, RunError) as error:
                if not failing:
                    log.warning("Cannot write to %s: %s", self._uri, error)
                failing = True


def _needed(names: Iterable[str]) -> list[str]:
    return [name for name in names if is_run_file(name) and not is_aside(name)]
