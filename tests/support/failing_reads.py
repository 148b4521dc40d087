"""Having reads of a sound file fail."""

import os
from pathlib import Path

from distreplay.core import files


def fail_reads(monkeypatch, path, code, times):
    """Let the next `times` openings of a file succeed, and their reads fail."""
    real_open = Path.open
    failures = [OSError(code, os.strerror(code))] * times

    def failing_open(self, *args, **kwargs):
        file = real_open(self, *args, **kwargs)
        if self == path and failures:
            error = failures.pop()

            def fail(*_):
                raise error

            file.read = file.readinto = fail
        return file

    monkeypatch.setattr(Path, "open", failing_open)
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0, 0))
    return failures
