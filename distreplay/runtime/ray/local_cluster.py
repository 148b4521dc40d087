"""A private Ray that listens on loopback only, contacts nothing, and leaves nothing behind."""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from distreplay.runtime.ray import compat
from distreplay.runtime.signals import STOP_SIGNALS

OBJECT_STORE_BYTES = 300_000_000
BYTES_PER_WORKER = 20_000_000
BYTES_PER_SHARD_ON_LEARNER = 80_000_000  # for the segments that the journal reads ahead
MAC_OBJECT_STORE_BYTES = 2**31  # Ray refuses a larger one on macOS
_LONGEST_FOLDER = 38  # Ray adds about 65 characters to it for a socket, whose path may have 103
VARIABLES = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", **compat.LOCAL_VARIABLES}


class LocalCluster:
    """Starts a private Ray. `python` is the command that starts each actor's process, such as a `ForkServer`'s."""

    def __init__(self, cpus: int, object_store_bytes: int = OBJECT_STORE_BYTES, python: str | None = None) -> None:
        self._processes: list[psutil.Process] = []
        self._stack = contextlib.ExitStack()
        try:
            self._start(cpus, object_store_bytes, python)
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)

    def close(self) -> None:
        """Shut Ray down and remove its files. Its processes block SIGTERM, so each is killed by its id."""
        atexit.unregister(self.close)
        children = self._processes
        self._processes = []
        if family := with_descendants(children):
            # The driver must leave before its cluster does, or Ray ends it too.
            compat.shutdown_local(lambda: kill(family))
            kill(family)
            psutil.wait_procs(children, timeout=5)
        self._stack.close()

    def _start(self, cpus: int, object_store_bytes: int, python: str | None) -> None:
        folder = short_folder()
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        (folder / compat.BOOTSTRAP_FILE).write_text("{}\n")
        home = os.path.expanduser("~")
        import ray  # noqa: F401  # before the environment changes, as this process may use another Ray later

        self._stack.callback(compat.reread_environment)
        self._stack.enter_context(_environment({**VARIABLES, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        self._stack.enter_context(compat.loopback_only())
        compat.reread_environment()
        before = set(psutil.Process().children())
        variables = {"HOME": home, "NCCL_SOCKET_IFNAME": "=lo"}  # left to itself, NCCL listens on an outside address
        with _environment({"HOME": str(folder)}), stop_signals_blocked():
            try:
                compat.init_local(
                    folder,
                    python,
                    num_cpus=cpus,
                    object_store_memory=object_store_bytes,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": variables, **({"py_executable": python} if python else {})},
                )
            finally:
                self._processes = [child for child in psutil.Process().children() if child not in before]
            # If the driver is killed, Ray's agents try to end themselves with SIGTERM, which is blocked in them.
            ids = [str(process.pid) for process in with_descendants(self._processes)]
            reaper = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("reaper.py"), folder, *ids],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "HOME": home},
                start_new_session=True,
            )
            self._stack.callback(reaper.communicate)
            self._stack.callback(reaper.kill)


def object_store_size(workers: int, shards_on_learners: int = 0) -> int:
    """Return the bytes of object store that a run with this many workers, and shards in learners' processes, gets."""
    wanted = OBJECT_STORE_BYTES + workers * BYTES_PER_WORKER + shards_on_learners * BYTES_PER_SHARD_ON_LEARNER
    return min(wanted, MAC_OBJECT_STORE_BYTES) if sys.platform == "darwin" else wanted


def short_folder() -> Path:
    """Make a private temporary folder whose path is short enough to hold Unix sockets."""
    short = len(os.fsencode(tempfile.gettempdir())) + len("/distreplay-12345678") <= _LONGEST_FOLDER
    return Path(tempfile.mkdtemp(prefix="distreplay-", dir=None if short else "/tmp"))


@contextlib.contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler afterwards, because `ray.init` replaces it."""
    handler: Any = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals, and so in every process that is started meanwhile.

    Those processes then survive a signal to the whole process group, and the driver can still save.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with keeping_sigterm_handler():
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    family = list(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            family += process.children(recursive=True)
    return family


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
