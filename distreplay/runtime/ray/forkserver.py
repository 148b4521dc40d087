"""A process that imports torch and Ray once, while Ray starts. The actors of a local cluster are forks of it.

They start in a tenth of the time, and share the memory of those imports. Ray runs `forkserver_client.py` in place of
each actor's Python, and that client asks this server for a fork.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from distreplay.runtime.host import THREAD_VARIABLES
from distreplay.runtime.ray import compat
from distreplay.runtime.ray.joining import session
from distreplay.runtime.ray.local_cluster import VARIABLES, kill, short_folder, stop_signals_blocked, with_descendants

if TYPE_CHECKING:
    from distreplay.config.schema import Config

_executable: ContextVar[str | None] = ContextVar("fork server", default=None)


class ForkServer:
    def __init__(self) -> None:
        self._folder = short_folder()
        path = str(self._folder / "socket")
        self.executable = shlex.join(
            [sys.executable, "-IS", str(Path(__file__).with_name("forkserver_client.py")), path]
        )
        # Libraries size their thread pools as they are imported, and threads do not survive a fork.
        variables = os.environ | VARIABLES | dict.fromkeys(THREAD_VARIABLES, "1")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        with socket.socket(socket.AF_UNIX) as listener, stop_signals_blocked():
            listener.bind(path)
            listener.listen(4096)
            line = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(self._folder)]
            self._process = psutil.Popen(line, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables)

    def close(self) -> None:
        """Kill the server and any fork that is left."""
        kill(with_descendants([self._process]))
        self._process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


@contextlib.contextmanager
def fork_server_for(config: "Config") -> Iterator[str | None]:
    """Yield the `executable` of a fork server, if the run is to have a private Ray. Nested uses share one server.

    The server's imports take longest of all that a start waits for, so enter this early.
    """
    private = config.runtime.mode == "ray" and not config.runtime.address and not session()
    if _executable.get() or not private or sys.platform != "linux":
        yield _executable.get()
        return
    with contextlib.closing(ForkServer()) as server:
        token = _executable.set(server.executable)
        try:
            yield server.executable
        finally:
            _executable.reset(token)


def _warm_up() -> None:
    gc.disable()  # imports leave little garbage, and looking for it takes a fifth of their time
    import numpy as np
    from gymnasium.spaces import Box

    from distreplay import Episode, Prioritized, ReplayBuffer
    from distreplay.collecting import worker as rollout  # noqa: F401

    compat.import_for_forks()
    rows = np.zeros((3, 1), np.float32)
    replay = ReplayBuffer(Box(0, 1), Box(0, 1), 8, priority=Prioritized())  # so that Numba loads its kernels
    replay.add(Episode(obs=rows, action=rows[1:], reward=[0, 0], terminated=False))
    replay.update_priorities(replay.sample(1).key, [1.0])
    gc.freeze()  # or the collector would write to every shared page
    gc.enable()


def _serve(listener: socket.socket, folder: str) -> socket.socket:
    """Fork for each client, and return its connection in the fork. All end when the driver's pipe closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    kill(psutil.Process().children())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _run_for_client(connection: socket.socket) -> None:
    """Take over the client's streams, folder, variables and arguments, and run its script."""
    import numpy as np
    import torch

    os.setpgid(0, 0)  # Ray ends a worker's whole group
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile() as lines:
        folder, variables, sys.argv = json.loads(lines.readline())
    connection.sendall(b".")
    connection.detach()  # the client exits when this closes, so it must stay open for the life of the process
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    np.random.seed()
    torch.default_generator.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _warm_up()
    _run_for_client(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
