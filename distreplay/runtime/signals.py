"""Signals that ask a run to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
DONE, STOPPED_EARLY, CTRL_C = 0, 75, 130  # exit statuses


def ignore_held_signals() -> None:
    """A private Ray's actors inherit the stop signals blocked. Ignore them instead, which no subprocess inherits."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def stop_requested() -> bool:
    """Whether the `StopSignals` that this process is in has noted a signal. A long wait should then end."""
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return isinstance(owner, StopSignals) and owner.received is not None


class StopSignals:
    """Inside `with`, the first signal is only noted. A later Ctrl-C stops without waiting for the save."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._at, self._at_once = 0.0, False
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN  # then the run is meant to outlive its terminal
            heard = [number for number in STOP_SIGNALS if not (nohup and number is signal.SIGHUP)]
            self._before = {number: signal.signal(number, self._note) for number in heard}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """While there is nothing to save, a signal ends the process at once."""
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False

    def _note(self, number: int, _frame: Any) -> None:
        if self._at_once:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(STOPPED_EARLY)
        if self.received is None:
            self.received, self._at = number, time.monotonic()
        # Wrappers such as `timeout` pass on a signal that the whole group got anyway.
        elif number == signal.SIGINT and time.monotonic() - self._at > 0.5:
            raise KeyboardInterrupt
