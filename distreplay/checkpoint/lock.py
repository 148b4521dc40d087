"""The lock that keeps a folder to one process."""

import errno
import fcntl
import logging
import os
import socket
from pathlib import Path

import psutil

from distreplay.core.errors import InputError

LOCK = ".lock"
MOST_BYTES = 400  # of the holder's description

log = logging.getLogger(__name__)


class FolderLock:
    """An `flock` on a file in the folder. The system drops it when the process dies, so it is never stale."""

    def __init__(self, folder: Path, name: str) -> None:
        """Take the lock of the folder that the user knows as `name`, or raise InputError if it is held."""
        self._handle = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        self._holder = b""
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                holder = self._read().decode(errors="replace").strip() or "another process"
                self.close()
                raise InputError(f"{name} is in use by {holder}. Stop that run, or wait for it.") from None
            log.warning("%s cannot be locked (%s). If a second run takes it, this one moves out.", name, error.strerror)

    def record_holder(self, run_id: str = "") -> None:
        """Write this process's id and host into the file, so that a run that is locked out can name it."""
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        if run_id:
            holder += f" (run {run_id})"
        self._holder = f"{holder}\n".encode()
        os.ftruncate(self._handle, 0)
        os.pwrite(self._handle, self._holder, 0)

    def is_in(self, folder: Path) -> bool:
        """Whether the folder's lock is this one, and still names this process.

        Where hosts share no locks, another run shows only by the name that it writes.
        """
        try:
            same_file = os.path.samestat((folder / LOCK).stat(), os.fstat(self._handle))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return same_file and self._read() == self._holder

    def folder(self) -> Path | None:
        """Return the folder that the lock's file is in now, or None if the file was removed."""
        paths = [Path(file.path) for file in psutil.Process().open_files() if file.fd == self._handle]
        return next((path.parent for path in paths if path.name == LOCK), None)

    def close(self) -> None:
        os.close(self._handle)

    def _read(self) -> bytes:
        return os.pread(self._handle, MOST_BYTES, 0)


def is_locked(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
