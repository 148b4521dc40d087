import signal
import sys
from contextlib import contextmanager

from isaaclab import RELEASE

launches = []  # the arguments of each, and the command line that it saw
closed = []


def _launch(args):
    assert not launches, "Isaac Sim starts once in a process."
    launches.append((dict(args), list(sys.argv)))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: closed.append(True))


class AppLauncher:
    def __init__(self, launcher_args=None, **kwargs):
        _launch({**(launcher_args or {}), **kwargs})


if RELEASE == 3:

    @contextmanager
    def launch_simulation(cfg, launcher_args=None):
        _launch(launcher_args or {})
        try:
            yield
        finally:
            closed.append(True)  # the real one ends the process
