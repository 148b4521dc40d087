"""The one instance of an env under `env.exclusive`: sharing it in a process, and keeping another from starting."""

import fcntl
import hashlib
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from distreplay.core.errors import InputError
from distreplay.envs.settings import EnvSettings
from distreplay.envs.stepper import Stepper

PATIENCE_SECONDS = 10.0  # for a process that has been killed to be gone

_built: dict[str, Stepper] = {}  # in this process, by the `key` of each


@dataclass(frozen=True, kw_only=True)
class OnlyInstance:
    """It is built by whoever first asks for it in a process, and all later users there get the same."""

    count: int  # the envs in it
    rendered: int = 0
    threads: int = 1
    key: str = field(default_factory=secrets.token_hex)

    def get(self, build: Callable[[], Stepper]) -> Stepper:
        if self.key not in _built:
            _built[self.key] = build()
            _built[self.key].closers.callback(_built.pop, self.key)
        return _built[self.key]

    def close(self) -> None:
        if self.key in _built:
            _built[self.key].close()


def claim(settings: EnvSettings) -> IO[str]:
    """Take this machine's lock for an env's id and arguments. It holds until the file is closed or the process ends."""
    name = hashlib.sha256(repr((settings.id.strip(), sorted(settings.kwargs.items()))).encode()).hexdigest()[:24]
    path = Path(tempfile.gettempdir(), f"distreplay-{os.getuid()}-{name}.lock")
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not _lock(file):
        if time.monotonic() > deadline:
            with file:
                holder = file.read() or "another process"
            raise InputError(f"{settings.id} is exclusive, and {holder} has it. Stop that, or wait until it ends.")
        time.sleep(0.1)
    file.truncate()
    file.write(f"process {os.getpid()}")
    file.flush()
    return file


def _lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
