"""The runs of a sweep that are going without it, as after the sweep was killed."""

import contextlib
import os
from collections.abc import Iterable

import psutil

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import run_folder
from distreplay.core.files import is_uri

TRAIN = ["-m", "distreplay", "train", "--resume"]
RUN_DIR = "run.dir="


class Survivors:
    """A run is found by its folder's lock, or by its command line, as it takes seconds to get as far as the lock."""

    def __init__(self) -> None:
        self._processes = _started_by_sweeps()
        self._folders: dict[str, RunFolder] = {}  # kept, as a bucket's lease is judged by watching it

    def holds(self, location: str) -> bool:
        """Whether another process is running the run at this location."""
        if location not in self._folders:
            self._folders[location] = run_folder(location)
        return self._process_of(location) is not None or self._folders[location].in_use()

    def stop(self, locations: Iterable[str]) -> None:
        """Have those of these runs that an earlier sweep started on this machine save and end, and wait for that."""
        processes = list(filter(None, map(self._process_of, locations)))
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.terminate()
        while any(map(_is_alive, processes)):
            psutil.wait_procs(processes, 0.1)

    def _process_of(self, location: str) -> psutil.Process | None:
        process = self._processes.get(_absolute(location, os.getcwd()))
        return process if process and _is_alive(process) else None


def _started_by_sweeps() -> dict[str, psutil.Process]:
    """Return this user's processes that look as `sweep.start` makes them, by their run's location."""
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            words = process.cmdline()
            if words[1:5] != TRAIN or not words[-1].startswith(RUN_DIR):
                continue
            if process.uids().real == os.getuid() and os.getsid(process.pid) == process.pid:
                found[_absolute(words[-1].removeprefix(RUN_DIR), process.cwd())] = process
    return found


def _absolute(location: str, start: str) -> str:
    return location if is_uri(location) else os.path.realpath(os.path.join(start, os.path.expanduser(location)))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
