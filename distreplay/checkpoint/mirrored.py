"""A run whose folder is a bucket. It works in a local copy, and a checkpoint counts once it is in the bucket."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from distreplay.checkpoint.bucket import BEAT_SECONDS, Bucket, Lease
from distreplay.checkpoint.folder import EVENTS, OWN_FILES, RunFolder
from distreplay.checkpoint.store import MANIFEST
from distreplay.errors import InputError, RunError
from distreplay.files import cache_folder, is_uri
from distreplay.replay.io import saving
from distreplay.replay.journal.scrub import Scrubber
from distreplay.replay.journal.segment import in_log_order, is_damaged

LOG_SECONDS = 15.0  # between uploads of the events and scores

log = logging.getLogger(__name__)


def run_folder(location: str | os.PathLike[str]) -> RunFolder:
    return MirroredFolder(str(location)) if is_uri(location) else RunFolder(location)


def runs_below(top: str) -> list[str]:
    """List the evaluated runs at a location, or at any depth below it."""
    if is_uri(top):
        bucket = Bucket(top)
        files = [f"{bucket.uri}/{name}" for name in bucket.checked(bucket.sizes)]
    else:
        files = [str(path) for path in RunFolder(top).path.glob("**/eval.csv")]
    if not (found := sorted(name.removesuffix("/eval.csv") for name in files if name.endswith("/eval.csv"))):
        raise InputError(f"{top} holds no run that has been evaluated.")
    return found


@contextlib.contextmanager
def readable(location: str | os.PathLike[str], only: Sequence[str] = ()) -> Iterator[RunFolder]:
    """Yield a run's folder on this machine. From a bucket, download the files in `only`, or all but the replay."""
    (folder := run_folder(location)).require_run()
    if not isinstance(folder, MirroredFolder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        bucket = folder.bucket
        names = only or [name for name in bucket.checked(bucket.sizes) if _is_run_file(name) and not _is_chunk(name)]
        bucket.checked(lambda: bucket.download(names, Path(copy)))
        yield RunFolder(copy)


class MirroredFolder(RunFolder):
    def __init__(self, uri: str) -> None:
        self.bucket = Bucket(uri)
        super().__init__(cache_folder() / hashlib.sha256(self.bucket.uri.encode()).hexdigest()[:16])
        self._lease, self._closing, self._logs = Lease(self.bucket), threading.Event(), threading.Lock()
        self._sent: dict[str, tuple[int, int]] = {}  # each uploaded file's size and time
        self._scrubber = Scrubber()
        self._threads: list[threading.Thread] = []

    @property
    def name(self) -> str:
        return self.bucket.uri

    def holds(self, *paths: Path) -> bool:
        there = {name.partition("/")[0] for name in self.bucket.checked(self.bucket.sizes)}
        return any(path.name in there for path in paths)

    def __enter__(self) -> Self:
        super().__enter__()
        try:
            self.bucket.checked(self._lease.take)
            self._repeat_in_thread(BEAT_SECONDS, self._lease.renew)
            for path in self.path.glob("[!.]*"):  # what a killed run left may be behind the bucket
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.bucket.checked(lambda: self.bucket.download(filter(_is_run_file, self.bucket.sizes()), self.path))
        except BaseException:
            self._release()
            raise
        self._sent = self._files()
        for name in filter(_is_chunk, self._sent):
            self._scrubber.sound(name, self._sent[name][0])
        self._repeat_in_thread(LOG_SECONDS, self._upload_logs)
        return self

    def upload(self) -> None:
        """Upload new files, manifests last. Then delete the checkpoints that the run has dropped, manifests first."""
        self._upload_logs()
        gone = [name for name in list(self._sent) if _is_saved(name) and not (self.path / name).exists()]
        files = {name: stamp for name, stamp in sorted(self._files().items()) if _is_saved(name)}
        self._forget_damaged()
        self._upload({name: files[name] for name in in_log_order(filter(_is_chunk, files))})
        self._lease.check()
        self._upload(dict(sorted(files.items(), key=lambda item: item[0].endswith(MANIFEST))))
        self._delete(sorted(gone, key=lambda name: not name.endswith(MANIFEST)))

    def upload_files(self, paths: Iterable[Path]) -> None:
        self._lease.check()
        self._upload(self._stamps(paths))

    def delete_files(self, paths: Iterable[Path]) -> None:
        self._delete(path.relative_to(self.path).as_posix() for path in paths)

    def __exit__(self, *_: object) -> None:
        self._following = False  # the local copy is about to go
        try:
            self.upload()
        except (OSError, RunError) as error:
            kept = self.path.rename(f"{self.path}-{time.strftime('%Y%m%d-%H%M%S')}")
            raise RunError(f"The run's last files did not reach {self.name}, and are in {kept}. {error}") from None
        else:
            shutil.rmtree(self.path, ignore_errors=True)
        finally:
            self._release()

    def _release(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()
        if self._threads:
            with contextlib.suppress(OSError, RunError):
                self._lease.release()
        super().__exit__()

    def _repeat_in_thread(self, seconds: float, job: Callable[[], None]) -> None:
        def repeat() -> None:
            failing = False
            while not self._closing.wait(seconds):
                try:
                    job()
                    failing = False
                except (OSError, RunError) as error:
                    if not failing:
                        log.warning("Cannot write to %s: %s", self.name, error)
                    failing = True

        self._threads.append(threading.Thread(target=repeat, daemon=True))
        self._threads[-1].start()

    def _upload_logs(self) -> None:
        with self._logs:
            self._lease.check()
            self._upload({name: stamp for name, stamp in self._files("*").items() if not _is_saved(name)})

    def _upload(self, files: dict[str, tuple[int, int]]) -> None:
        for name, stamp in files.items():
            if name not in self._sent or (self._sent[name] != stamp and not _is_chunk(name)):  # those never change
                try:
                    data = (self.path / name).read_bytes()
                except FileNotFoundError:  # the journal has dropped it meanwhile
                    continue
                self.bucket.write(name, data)
                self._sent[name] = stamp
                if _is_chunk(name):
                    self._scrubber.sound(name, len(data))

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.bucket.remove(name)
            self._sent.pop(name, None)
            self._scrubber.forget(name)

    def _forget_damaged(self) -> None:
        """Look for segments whose copy in the bucket is damaged, and count them as not sent."""
        sent = list(filter(_is_chunk, list(self._sent)))
        sizes = self.bucket.sizes() if sent else {}
        for name in self._scrubber.due({name: sizes.get(name) for name in sent}):
            path = self.path / name
            with contextlib.suppress(FileNotFoundError):
                if self.bucket.read(name) == (ours := path.read_bytes()):
                    self._scrubber.sound(name, len(ours))
                elif self._stamps([path]).get(name) == self._sent.get(name) and not is_damaged(path):
                    log.warning("%s/%s is damaged, and is uploaded again.", self.name, name)
                    self._sent.pop(name, None)

    def _files(self, pattern: str = "**/*") -> dict[str, tuple[int, int]]:
        return self._stamps(self.path.glob(pattern))

    def _stamps(self, paths: Iterable[Path]) -> dict[str, tuple[int, int]]:
        found = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if _is_run_file(name := path.relative_to(self.path).as_posix()) and path.is_file():
                    found[name] = (stat := path.stat()).st_size, stat.st_mtime_ns
        return found


def _is_run_file(name: str) -> bool:
    """Whether a run or a buffer's journal writes this file. Anything else in the bucket is not fetched or touched."""
    top = name.partition("/")[0]
    ours = top in (*OWN_FILES, saving.MANIFEST, saving.DATA_FOLDERS[0]) or top.startswith(EVENTS)
    return ours and not name.rpartition("/")[2].startswith(".")


def _is_saved(name: str) -> bool:
    """Whether a file is part of a checkpoint or a saved buffer, and so must not be uploaded ahead of its turn."""
    return "/" in name or name == saving.MANIFEST


def _is_chunk(name: str) -> bool:
    return "/chunks/" in f"/{name}"
