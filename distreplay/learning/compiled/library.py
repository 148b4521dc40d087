"""The shared library of one trace: its place in the cache, the process that builds it, and loading it."""

import contextlib
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from distreplay.core.files import cache_folder, replace_file, sealed, unsealed
from distreplay.core.imports import first_line
from distreplay.learning.hardware import cpu_features

SOURCES = "build.py", "product.cpp", "product.py", "rewrites.py"  # that decide what is built from a trace


class CannotCompile(Exception):
    """Its message says why, as a clause that follows "as"."""


class Library:
    """Its file ends in a checksum, as loading one that is cut short or altered would crash the process."""

    def __init__(self, program: str) -> None:
        sources = [Path(__file__).with_name(name).read_text() for name in SOURCES]
        key = json.dumps([program, sources, torch.__version__, platform.machine(), cpu_features()])
        self.path = cache_folder() / "updates" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
        self._program = program
        self._process: subprocess.Popen[bytes] | None = None
        self._damaged: tuple[int, int] | None = None  # the inode and time of a file that failed its check

    @property
    def building(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def build(self) -> None:
        """Start the compiler, unless it is at work. It ends when this object or this process does."""
        if self._process is not None:
            return
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._output = tempfile.TemporaryFile()  # noqa: SIM115
            output = self._output.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.build", f"/dev/fd/{output}"],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[output],
                env=variables,
                process_group=0,
            )
            assert self._process.stdin
            weakref.finalize(self, self._process.stdin.close)
            self._process.stdin.write(f"{self._program}\n".encode())
            self._process.stdin.flush()
        except OSError as error:
            raise CannotCompile(f"the compiler could not be started: {error}") from error

    def ready(self, seconds: float | None = 0) -> bool:
        """Whether a sound library is in the cache, after waiting that long for a build that is under way."""
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if status := self._process.wait(seconds):
                    self._log.seek(0)
                    said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise CannotCompile(f"compiling it failed: {said or f'the compiler ended with status {status}'}")
                self._process = None  # so that it is built again if the cache is emptied
                self._store()
        return self._is_sound()

    def load(self) -> Callable[[list[Tensor]], list[Tensor]]:
        try:
            return torch._C._aoti.AOTIModelContainerRunnerCpu(str(self.path), 1).run
        except RuntimeError as error:
            raise CannotCompile(f"{self.path} does not load, and should be deleted: {first_line(error)}") from error

    def _store(self) -> None:
        """Put what the compiler has made into the cache."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)  # the cache may have been emptied meanwhile
            with self._output:
                self._output.seek(0)
                replace_file(self.path, sealed(self._output.read(), self.path.name))
        except OSError as error:
            raise CannotCompile(f"{self.path} cannot be written: {error.strerror}") from error
        self._damaged = None
        if not self._is_sound():
            raise CannotCompile(f"{self.path} does not read back as it was written")

    def _is_sound(self) -> bool:
        try:
            status = self.path.stat()
            stamp = status.st_ino, status.st_ctime_ns
            if stamp != self._damaged and unsealed(self.path.read_bytes(), self.path.name) is None:
                self._damaged = stamp
        except OSError:
            return False
        return stamp != self._damaged
