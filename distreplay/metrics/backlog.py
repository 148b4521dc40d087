"""The points that a logger has yet to send. They can be kept in the run's folder, for a resume to send."""

import contextlib
import json
import logging
import math
import os
import sys
import threading
from array import array
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from distreplay.core.files import move_aside, replace_file

Point = tuple[int, dict[str, float]]  # a step, and the value of each curve at it
_Packed = tuple[int, tuple[str, ...], "array[float]"]

log = logging.getLogger(__name__)


class Backlog:
    """A queue with no limit. A value takes 16 bytes, so a day's points take some 30 MB. Any thread may use it."""

    def __init__(self, folder: os.PathLike[str], service: str) -> None:
        self._folder = folder
        self._name = f"unsent-{service}.json"
        self._points: deque[_Packed] = deque()
        self._lock = threading.Lock()
        self._file_lock = threading.Lock()
        self._has_file = self.path.exists()
        if self._has_file:
            self._load()

    @property
    def path(self) -> Path:
        return Path(self._folder, self._name)

    def __len__(self) -> int:
        return len(self._points)

    def add(self, step: int, values: Mapping[str, float | None]) -> None:
        """Add a point's finite values."""
        finite = {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
        if finite:
            with self._lock:
                self._points.append(_pack(step, finite))

    def first(self) -> Point:
        return _unpack(self._points[0])

    def replace_first(self, *parts: Point) -> None:
        """Remove the oldest point, and put any `parts` in its place."""
        with self._lock:
            self._points.popleft()
            self._points.extendleft(_pack(*part) for part in reversed(parts))
        if self._has_file and not self._points:
            self.save()

    def save(self) -> bool:
        """Write the points to the run's folder, or remove the file if there are none. Returns whether that worked."""
        with self._file_lock, contextlib.suppress(OSError):
            with self._lock:
                points = list(self._points)
            if points:
                replace_file(self.path, "\n".join(json.dumps(_unpack(point)) for point in points).encode())
            elif self._has_file:
                self.path.unlink(missing_ok=True)
            self._has_file = bool(points)
            return True
        return False

    def _load(self) -> None:
        """Read the file, which has a point on each line. A damaged one is set aside, and its sound lines count."""
        damaged = 0
        for line in self.path.read_bytes().splitlines():
            try:
                step, values = json.loads(line)
                self.add(int(step), values)
            except (ValueError, TypeError, AttributeError, OverflowError):
                damaged += 1
        if damaged:
            aside = move_aside(self.path, Path(self._folder, "aside"))
            log.warning("%d lines of %s are damaged, and are not sent. The file is now %s.", damaged, self._name, aside)
            self.save()


def _pack(step: int, values: Mapping[str, float]) -> _Packed:
    return step, tuple(map(sys.intern, values)), array("d", values.values())


def _unpack(point: _Packed) -> Point:
    step, names, values = point
    return step, dict(zip(names, values, strict=True))
