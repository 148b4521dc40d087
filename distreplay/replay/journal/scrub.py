"""Choosing which files to read again, so that damage is found while the steps can still be written anew."""

import time
from collections.abc import Iterator, Mapping

SCRUB_SECONDS = 0.2  # of each checkpoint, spent on files that show no sign of a change


class Scrubber:
    """Remembers a *stamp* of each file, such as its size and time, from when the file was last known to be sound."""

    def __init__(self) -> None:
        self._stamps: dict[str, object] = {}  # the file that has gone unread for longest comes first

    def sound(self, name: str, stamp: object) -> None:
        self._stamps.pop(name, None)
        self._stamps[name] = stamp

    def forget(self, name: str) -> None:
        self._stamps.pop(name, None)

    def due(self, stamps: Mapping[str, object]) -> Iterator[str]:
        """Of these files, yield all whose stamp has changed, and then others in turn until the time is up."""
        known = self._stamps.copy()
        yield from (name for name, stamp in stamps.items() if name not in known or known[name] != stamp)
        deadline = time.monotonic() + SCRUB_SECONDS
        for name, stamp in known.items():
            if name in stamps and stamps[name] == stamp:
                yield name
                if time.monotonic() > deadline:
                    return
