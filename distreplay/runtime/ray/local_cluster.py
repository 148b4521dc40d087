"""A private Ray that listens on loopback only, contacts nothing, and leaves nothing behind."""

from __future__ import annotations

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
from unittest import mock

import psutil

from distreplay.runtime.host import STOP_SIGNALS

OBJECT_STORE_BYTES = 300_000_000
_LONGEST_FOLDER = 38  # Ray adds about 65 characters to it for a socket, whose path may have 103
PRIVATE = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
}


class LocalCluster:
    def __init__(self, cpus: int, object_store_bytes: int = OBJECT_STORE_BYTES) -> None:
        self._processes: list[psutil.Process] = []
        self._stack = contextlib.ExitStack()
        try:
            self._start(cpus, object_store_bytes)
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)

    def close(self) -> None:
        """Ray's processes do not hear SIGTERM, so they are killed, each by its own id."""
        atexit.unregister(self.close)
        family, self._processes = _family(self._processes), []
        if family:
            import ray

            # The driver must leave before its cluster does, or Ray ends it too.
            node = ray._private.worker._global_node
            if node is not None:
                node.kill_all_processes = lambda *_, **__: _kill(family)
            ray.shutdown()
            _kill(family)
        self._stack.close()

    def _start(self, cpus: int, object_store_bytes: int) -> None:
        folder = short_folder()
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # Ray's head asks the cloud metadata addresses where it runs, unless this file is in its HOME.
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        home = os.path.expanduser("~")
        import ray
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        # Ray's processes read the environment. This one has read it already, and may use another Ray later.
        self._stack.enter_context(_environment({**PRIVATE, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        self._stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        AuthenticationTokenLoader.instance().reset_cache()
        self._stack.callback(AuthenticationTokenLoader.instance().reset_cache)

        before = set(psutil.Process().children())
        with _environment({"HOME": str(folder)}), signals_held(), _without_extras():
            try:
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    object_store_memory=object_store_bytes,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": {"HOME": home}},
                    _temp_dir=str(folder),
                    _system_config={
                        "enable_worker_prestart": False,
                        "prestart_worker_first_driver": False,
                        "worker_maximum_startup_concurrency": 8,
                    },
                )
            finally:
                self._processes = [child for child in psutil.Process().children() if child not in before]
            # Ray's agents would end themselves with SIGTERM when the driver is killed, and they do not hear it.
            script, ids = Path(__file__).with_name("reaper.py"), [str(p.pid) for p in _family(self._processes)]
            sweeper = subprocess.Popen(
                [sys.executable, "-P", script, folder, *ids],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "HOME": home},
                start_new_session=True,
            )
            self._stack.callback(sweeper.communicate)
            self._stack.callback(sweeper.kill)


def short_folder() -> Path:
    """A new private one, in which a socket's path is not too long."""
    short = len(os.fsencode(tempfile.gettempdir())) + len("/distreplay-12345678") <= _LONGEST_FOLDER
    return Path(tempfile.mkdtemp(prefix="distreplay-", dir=None if short else "/tmp"))


@contextlib.contextmanager
def _without_extras() -> Iterator[None]:
    """Even with no dashboard, Ray starts its server and an autoscaler, which take two seconds and have no work."""
    from ray._private.node import Node

    def no_server(node: Any, **_: object) -> None:
        node._webui_url = ""

    with mock.patch.multiple(Node, start_monitor=lambda _: None, start_api_server=no_server, create=True):
        yield


@contextlib.contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs one of its own."""
    handler: Any = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Processes started meanwhile inherit the mask. So they outlive a signal to the whole process group, and
    the driver can still save."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with keeping_sigterm_handler():
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _family(processes: list[psutil.Process]) -> list[psutil.Process]:
    family = list(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            family += process.children(recursive=True)
    return family


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([p for p in processes if _is_own_child(p)], timeout=5)


def _is_own_child(process: psutil.Process) -> bool:
    try:
        return process.ppid() == os.getpid()
    except psutil.Error:
        return False
