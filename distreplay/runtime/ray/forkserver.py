"""A process that imports torch and Ray once, while Ray starts. An embedded run's actors are forks of it.

They start in a tenth of the time, and share the memory of those imports. Ray starts `forkserver_client.py` in place of
each actor's Python, and that asks for the fork.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from distreplay.runtime.host import THREAD_VARIABLES
from distreplay.runtime.ray.local_cluster import PRIVATE, short_folder, signals_held


class ForkServer:
    def __init__(self) -> None:
        self._folder = short_folder()
        path = str(self._folder / "nursery")
        self.executable = shlex.join(
            [sys.executable, "-IS", str(Path(__file__).with_name("forkserver_client.py")), path]
        )
        # Libraries size their thread pools as they are imported, and threads do not survive a fork.
        variables = os.environ | PRIVATE | dict.fromkeys(THREAD_VARIABLES, "1")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        with socket.socket(socket.AF_UNIX) as listener, signals_held():
            listener.bind(path)
            listener.listen(4096)
            line = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(self._folder)]
            self._process = psutil.Popen(line, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables)

    def close(self) -> None:
        """Also ends any fork that is left."""
        with contextlib.suppress(psutil.Error):
            for process in (*self._process.children(recursive=True), self._process):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


def _warm_up() -> None:
    import numpy as np
    import ray  # noqa: F401
    from gymnasium.spaces import Box

    from distreplay import Episode, Prioritized, ReplayBuffer
    from distreplay.loops import evaluate, learn, rollout  # noqa: F401

    rows = np.zeros((3, 1), np.float32)
    replay = ReplayBuffer(Box(0, 1), Box(0, 1), 8, priority=Prioritized())  # so that Numba loads its kernels
    replay.add(Episode(obs=rows, action=rows[1:], reward=[0, 0], terminated=False))
    replay.update_priorities(replay.sample(1).key, [1.0])
    gc.freeze()  # or the collector would write to every shared page


def _serve(listener: socket.socket, folder: str) -> socket.socket:
    """Returns in each fork. The nursery itself ends when the driver's end of its input closes."""
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        door = listener.accept()[0]
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return door
        door.close()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _become(door: socket.socket) -> None:
    """Take over the door's streams, folder, variables and arguments, and run its script."""
    import numpy as np
    import torch

    os.setpgid(0, 0)  # Ray ends a worker's whole group
    for number, stream in enumerate(socket.recv_fds(door, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with door.makefile() as lines:
        folder, variables, sys.argv = json.loads(lines.readline())
    door.sendall(b".")
    door.detach()  # it stays open for the life of this process, and the door waits as long
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    np.random.seed()
    torch.default_generator.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _warm_up()
    _become(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
