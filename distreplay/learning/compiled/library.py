"""The shared library of an agent's phases: its place in the cache, starting its builder, and loading it."""

import contextlib
import ctypes
import fcntl
import hashlib
import json
import os
import platform
import select
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from distreplay.core.files import cache_folder, unsealed
from distreplay.core.imports import first_line
from distreplay.learning.compiled.builder import BUILT, lock_of
from distreplay.learning.compiled.part_function import PartFunction
from distreplay.learning.compiled.parts import Program, split
from distreplay.learning.hardware import cpu_features

Function = Callable[[list[Tensor]], Sequence[Tensor]]

LINGER_SECONDS = 600  # that a build may go on for after its run has ended
END_WITH_RUN = "DISTREPLAY_BUILDS_END_WITH_RUN"  # the variable that forbids it
BUILDER = "-m", f"{__package__}.builder"
# A run kills all its descendants when it ends, so the builder is left an orphan, with the same standard input.
_ORPHANED = "sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "sh"


class CannotCompile(Exception):
    """Its message says why, as a clause that follows "as"."""


def builds_outlive_runs() -> bool:
    return os.environ.get(END_WITH_RUN, "").lower() in ("", "0", "false")


class Library:
    """Its file ends in a checksum, as loading one that is cut short or altered would crash the process.

    A builder holds the lock of a file beside it, so runs that want the same library share one build.
    """

    def __init__(self, programs: Sequence[str]) -> None:
        self.programs = sorted(set(programs))
        here = Path(__file__).parent
        sources = [path.read_text() for path in sorted(here.iterdir()) if path.suffix in (".py", ".cpp", ".h")]
        key = json.dumps([self.programs, sources, torch.__version__, platform.machine(), cpu_features()])
        self.path = cache_folder().absolute() / "updates" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
        self._lock: IO[bytes] | None = None  # the file that is locked by the builder which this library waits for
        self._lifeline: IO[bytes] | None = None  # that builder's standard input, if it was started from here
        self._damaged: tuple[int, int] | None = None  # the inode and time of a file that failed its check

    @property
    def building(self) -> bool:
        if self._lifeline is not None:
            return _has_reader(self._lifeline)
        return self._lock is not None and _is_locked(self._lock)

    def build(self) -> None:
        """Start a builder, unless one is at work for this run or for another."""
        if self._lock is not None:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CannotCompile(f"the cache's folder cannot be made: {error}") from error
        try:
            with lock_of(self.path).open("ab") as lock:
                self._lock = lock_of(self.path).open("rb")
                weakref.finalize(self, self._lock.close)
                if _take(lock) and not self._is_sound():
                    lock.truncate(0)
                    self._start(lock)
        except FileNotFoundError:
            pass  # another run's builder has just ended, or the cache was emptied
        except OSError as error:
            raise CannotCompile(f"the compiler could not be started: {error}") from error

    def ready(self) -> bool:
        """Whether a sound library is in the cache. Raises CannotCompile if a build that was started here failed."""
        if self._lock is not None and not self.building:
            with self._lock as log:
                said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            was_ours = self._lifeline is not None
            self._lock = self._lifeline = None  # so that it is built again if the cache is emptied
            if was_ours and said != BUILT:
                raise CannotCompile(f"compiling it failed: {said or 'the compiler was killed'}")
        return self._is_sound()

    def load(self, program: str) -> Function:
        try:
            return open_library(self.path, list(map(json.loads, self.programs)), self.programs.index(program))
        except OSError as error:
            raise CannotCompile(f"{self.path} does not load, and should be deleted: {first_line(error)}") from error

    def _start(self, lock: IO[bytes]) -> None:
        linger = LINGER_SECONDS if builds_outlive_runs() else 0
        starter = subprocess.Popen(
            [*_ORPHANED, sys.executable, "-P", "-W", "ignore", *BUILDER, self.path, str(linger)],
            stdin=subprocess.PIPE,
            stdout=lock,
            stderr=lock,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))},
            start_new_session=True,
        )
        assert starter.stdin
        self._lifeline = starter.stdin
        weakref.finalize(self, starter.stdin.close)
        starter.wait()
        with contextlib.suppress(BrokenPipeError):  # `ready` tells why it has ended
            starter.stdin.write(f"{json.dumps(self.programs)}\n".encode())
            starter.stdin.flush()

    def _is_sound(self) -> bool:
        try:
            status = self.path.stat()
            stamp = status.st_ino, status.st_ctime_ns
            if stamp != self._damaged and unsealed(self.path.read_bytes(), self.path.name) is None:
                self._damaged = stamp
        except OSError:
            return False
        return stamp != self._damaged


def open_library(path: Path, programs: list[Program], index: int) -> Function:
    """Return the function for one of the programs that this library was built from."""
    library = ctypes.PyDLL(str(path))
    return joined(programs, index, lambda number, _: PartFunction(library, f"part{number}"))


def joined(programs: list[Program], index: int, function_of: Callable[[int, Program], Function]) -> Function:
    """Return the function that runs the parts of one of the programs in turn."""
    parts = split(programs)
    places = {number: place for place, number in enumerate(programs[index]["inputs"])}
    steps = []
    for number in parts.routes[index]:
        part = parts.programs[number]
        steps.append((function_of(number, part), [places[each] for each in part["inputs"]]))
        places |= {each: place for place, each in enumerate(part["outputs"], len(places))}

    def run(inputs: list[Tensor]) -> Sequence[Tensor]:
        tensors = list(inputs)
        for function, taken in steps:
            outputs = function([tensors[place] for place in taken])
            tensors += outputs
        return outputs

    return run


def _take(lock: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # on a file system with no locks, each run builds for itself
    return True


def _has_reader(pipe: IO[bytes]) -> bool:
    errors = select.poll()
    errors.register(pipe, select.POLLERR)
    return not errors.poll(0)


def _is_locked(lock: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(lock, fcntl.LOCK_UN)
    return False
