"""The progress line: live on a terminal, and plain lines when piped."""

import contextlib
import sys
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

PIPED_SECONDS = 10.0


class Progress:
    def __init__(self) -> None:
        self._live = Live(console=Console(), auto_refresh=False, transient=True) if sys.stdout.isatty() else None
        self._shown = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._shown >= (0.25 if self._live else PIPED_SECONDS)

    def show(self, line: str) -> None:
        self._shown = time.monotonic()
        if self._live is None:
            self.say(line)
            return
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(Text(line), refresh=True)

    def say(self, line: str) -> None:
        """Print a line that stays on the screen. A closed pipe is ignored, so that it does not end the run."""
        with contextlib.suppress(OSError):
            if self._live:
                self._live.console.print(Text(line), soft_wrap=True)
            else:
                print(line, flush=True)

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"
