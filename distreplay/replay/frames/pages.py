"""Where a shard keeps its frames' bytes: in pages of memory, or in pages of one file."""

import errno
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from distreplay.core.errors import DiskFull, InputError, RunError
from distreplay.core.machine import format_bytes, free_memory, total_memory

PAGE = 2**20  # bytes
LEAST_PAGES = 64  # that a shard keeps in memory, however little is free

Piece = tuple[Any, int, int]  # a page, and a start and a stop within it


class Pages(Protocol):
    def limit(self, held: int) -> int:
        """Return how many pages to keep at most, counting those that are `held` now. Older steps are evicted."""

    def take(self) -> Any: ...

    def release(self, page: Any) -> None: ...

    def write(self, page: Any, start: int, data: np.ndarray) -> None: ...

    def read(self, pieces: Sequence[Piece]) -> np.ndarray: ...


class MemoryPages:
    """Each page is mapped by itself, so that its memory goes back to the system when it is released."""

    def limit(self, held: int) -> int:
        # Where others take the reserve, it gives up a page with each write. So a brief peak costs few steps.
        room = free_memory() - memory_reserve(total_memory())
        return max(held + max(room // PAGE, -1), LEAST_PAGES)

    def take(self) -> np.ndarray:
        return np.frombuffer(mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE), np.uint8)

    def release(self, page: np.ndarray) -> None:
        pass

    def write(self, page: np.ndarray, start: int, data: np.ndarray) -> None:
        page[start : start + len(data)] = data

    def read(self, pieces: Sequence[Piece]) -> np.ndarray:
        return np.concatenate([page[start:stop] for page, start, stop in pieces])


class DiskPages:
    """A page is an offset in a file that has no name, so it goes with its process, however that ends.

    It is read and written by system calls. A mapped file would end the process on a full or failing disk.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file, name = tempfile.mkstemp(prefix="frames-", dir=folder)
            os.unlink(name)
        except OSError as error:
            raise InputError(f"The replay's disk, {folder}, is no folder that can be written to: {error}") from None
        weakref.finalize(self, os.close, self._file)
        self._size, self._owner = 0, os.getpid()
        self._unused: list[int] = []

    def limit(self, held: int) -> int:
        return sys.maxsize  # a disk that is full refuses new steps, and so loses none

    def take(self) -> int:
        if not self._unused:
            if _room(os.fstatvfs(self._file)) < PAGE:
                raise self._refusal("the disk is full, but for a margin that is left to other files")
            self._unused.append(self._size)
            self._size += PAGE
        return self._unused.pop()

    def release(self, page: int) -> None:
        self._unused.append(page)

    def write(self, page: int, start: int, data: np.ndarray) -> None:
        self._check_owner()
        try:
            done = 0
            while done < len(data):
                done += os.pwrite(self._file, data[done:].data, page + start + done)
        except OSError as error:
            raise self._refusal(error.strerror) from None

    def read(self, pieces: Sequence[Piece]) -> np.ndarray:
        self._check_owner()
        out, at = np.empty(sum(stop - start for _, start, stop in pieces), np.uint8), 0
        try:
            if hasattr(os, "posix_fadvise"):  # so that the disk fetches them all at once
                for page, start, stop in pieces:
                    os.posix_fadvise(self._file, page + start, stop - start, os.POSIX_FADV_WILLNEED)
            for page, start, stop in pieces:
                if os.preadv(self._file, [out.data[at : at + stop - start]], page + start) != stop - start:
                    raise OSError(errno.EIO, "the file was cut short")
                at += stop - start
        except OSError as error:
            raise RunError(f"The replay's frames cannot be read in {self._folder}: {error.strerror}.") from None
        return out

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:  # both would write the one file, and each would read the other's frames
            raise InputError("A buffer with a disk cannot be used in a forked process. Use a ShardedReplay.")

    def _refusal(self, why: str | None) -> DiskFull:
        return DiskFull(
            f"The replay's disk, {self._folder}, takes no more frames after {format_bytes(self._size)}: {why}. "
            "Make room there, or lower the capacity."
        )


def memory_reserve(total: int) -> int:
    """Return how much of `total` memory the frames leave free: the 5% within which Ray kills processes, and more."""
    return total // 20 + min(total // 10, 10**9)


def disk_room(folder: Path) -> int:
    """Return the bytes that frames may still take in a folder, which need not exist. Some are left for other files."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"The replay's disk is {folder}, but {nearest} is no folder that can be written to.")
    return _room(os.statvfs(nearest))


def _room(disk: os.statvfs_result) -> int:
    return max(disk.f_bavail * disk.f_frsize - min(disk.f_blocks * disk.f_frsize // 20, 2 * 10**9), 0)
