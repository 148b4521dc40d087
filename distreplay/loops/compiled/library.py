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

from distreplay.files import cache_folder
from distreplay.imports import first_line
from distreplay.loops.hardware import cpu_features

SOURCES = "build.py", "product.cpp", "product.py", "rewrites.py"  # that decide what is built from a trace


class CannotCompile(Exception):
    """Its message says why, as a clause that follows "as"."""


class Library:
    def __init__(self, program: str) -> None:
        sources = [Path(__file__).with_name(name).read_text() for name in SOURCES]
        key = json.dumps([program, sources, torch.__version__, platform.machine(), cpu_features()])
        self.path = cache_folder() / "updates" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
        self._program = program
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def building(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def build(self) -> None:
        """Start the compiler, unless it is at work. It ends when this object or this process does."""
        if self._process is not None:
            return
        line = [sys.executable, "-P", "-W", "ignore", "-m", f"{__package__}.build", str(self.path)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                line, stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, env=variables, process_group=0
            )
            assert self._process.stdin
            weakref.finalize(self, self._process.stdin.close)
            self._process.stdin.write(f"{self._program}\n".encode())
            self._process.stdin.flush()
        except OSError as error:
            raise CannotCompile(f"the compiler could not be started: {error}") from error

    def ready(self, seconds: float | None = 0) -> bool:
        """Whether the library is in the cache, after waiting that long for a build that is under way."""
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if status := self._process.wait(seconds):
                    self._log.seek(0)
                    said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise CannotCompile(f"compiling it failed: {said or f'the compiler ended with status {status}'}")
                self._process = None  # so that it is built again if the cache is emptied
        return os.path.exists(self.path)

    def load(self) -> Callable[[list[Tensor]], list[Tensor]]:
        try:
            return torch._C._aoti.AOTIModelContainerRunnerCpu(str(self.path), 1).run
        except RuntimeError as error:
            raise CannotCompile(f"{self.path} does not load, and should be deleted: {first_line(error)}") from error
