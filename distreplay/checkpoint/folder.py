"""A run's folder, and the lock that keeps it to one process."""

import errno
import fcntl
import itertools
import logging
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from distreplay.checkpoint.store import Checkpoints
from distreplay.errors import InputError

EVENTS = "events.out.tfevents."
OWN_FILES = (
    "config.yaml",
    "summary.json",
    "eval.csv",
    "best.safetensors",
    "prior.safetensors",
    "reward.safetensors",
    "checkpoints",
)

log = logging.getLogger(__name__)


class RunFolder:
    setting = "run.dir"  # by which the user chose it

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.name = str(self.path)  # as the user knows it
        self.config, self.summary, self.scores, self.best, self.prior, self.reward, self.checkpoints = (
            self.path / name for name in OWN_FILES
        )
        self.actors, self.token = self.path / "actors.json", self.path / "token"
        self._lock_path = self.path / ".lock"
        self._lock: int | None = None

    @classmethod
    def fresh(cls, wanted: Path) -> Self:
        """Create the folder `wanted`, or if that exists `wanted-2`, and so on."""
        for count in itertools.count(1):
            folder = cls(f"{wanted}-{count}" if count > 1 else wanted)
            try:
                folder.path.mkdir(parents=True)
                break
            except OSError as error:
                if not os.path.lexists(folder.path):
                    raise folder._unwritable(error) from None
        return folder

    def holds(self, *paths: Path) -> bool:
        return any(map(os.path.exists, paths))

    def holds_run(self) -> bool:
        return self.holds(self.config, self.summary, self.scores, self.checkpoints)

    def results(self) -> Iterator[tuple[str, bytes]]:
        """Yield the relative path and content of each file, except the replay's steps and older checkpoints."""
        newest = Checkpoints(self.checkpoints).newest(with_replay=False)
        files = [*(self.path / name for name in OWN_FILES), *self.path.glob(EVENTS + "*")]
        for path in (*(newest.folder.iterdir() if newest else ()), *files):
            if path.is_file():
                yield path.relative_to(self.path).as_posix(), path.read_bytes()

    def upload(self) -> None:
        """Copy new files to the run's bucket. A local folder has none, so this does nothing."""

    def upload_files(self, paths: Iterable[Path]) -> None:
        """Copy these files to the bucket, in order."""

    def delete_files(self, paths: Iterable[Path]) -> None:
        """Delete these files from the bucket."""

    def refuse_if_taken(self) -> None:
        if self.holds_run():
            raise InputError(
                f"{self.name} holds another run. Choose another run.dir, or go on with `distreplay resume`."
            )

    def require_run(self) -> None:
        if not self.holds(self.config):
            raise InputError(f"{self.name} is not a run's folder: it has no {self.config.name}.")

    def __enter__(self) -> Self:
        """Lock the folder. The system releases the lock when the process dies, so it is never stale."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            handle = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                holder = os.read(handle, 200).decode(errors="replace").strip() or "another process"
                os.close(handle)
                raise InputError(f"{self.name} is in use by {holder}. Stop that run, or wait for it.") from None
            log.warning("%s cannot be locked (%s), so nothing keeps a second run out.", self.path, error.strerror)
        self._lock = handle
        return self

    def in_use(self) -> bool:
        """Whether a process holds the folder's lock."""
        try:
            with self._lock_path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def record_holder(self) -> None:
        """Write this process's id and host into the lock file, so that a run that is locked out can name it."""
        assert self._lock is not None
        os.ftruncate(self._lock, 0)
        os.pwrite(self._lock, f"process {os.getpid()} on {socket.gethostname()}\n".encode(), 0)

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another {self.setting}.")
