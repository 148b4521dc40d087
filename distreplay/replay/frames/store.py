"""A shard's frames: a queue of bytes, which references address by their count from the first byte ever added."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.machine import format_bytes
from distreplay.replay.frames.decoding import decode
from distreplay.replay.frames.packing import BlobWriter
from distreplay.replay.frames.pages import PAGE, DiskPages, MemoryPages, Pages
from distreplay.replay.frames.refs import NO_FRAMES, collect, ranges_of, ref_fields, shift

_NEVER = _PASSING = 2**62  # past every address; and the address of the frames that `lend` holds

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Held:
    page: Any
    until: int = 0  # the rows from this position on need none of it


class FrameStore:
    """Holds the bytes that a store's rows refer to, and lets a page of them go with the last row that needs it."""

    def __init__(self, disk: Path | None = None) -> None:
        self._pages: Pages = MemoryPages() if disk is None else DiskPages(disk)
        self._held: dict[int, _Held] = {}  # by address // PAGE
        self._first = self._head = 0  # the oldest page's number, and the address of the next byte
        self._limit: int | None = None  # pages; found once for each write, so that asking twice gives one answer
        self._lent = NO_FRAMES
        self._warned = False

    def held_bytes(self, oldest: np.ndarray) -> int:
        """Return the size of the frames, given the oldest row, or none."""
        first = int(_first_addresses(oldest).min(initial=_NEVER))
        return self._head - (first if first < _NEVER else self._first * PAGE) if self._held else 0

    def tail_for(self, size: int) -> int:
        """Return the position of the oldest row that can stay if `size` more bytes are added."""
        pages = -(-(self._head + size) // PAGE) - self._first
        if pages <= len(self._held):
            return 0
        if self._limit is None:
            self._limit = self._pages.limit(len(self._held))
        excess = min(pages - self._limit, len(self._held))
        return self._held[self._first + excess - 1].until if excess > 0 else 0

    def warn_of_eviction(self, rows: int, capacity: int) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "A replay shard is running out of memory, with %s of frames. It now evicts at about %s observations, "
                "not at its capacity of %s. Lower the capacity, add shards on other nodes, or keep the frames on "
                "a disk (replay.disk).",
                *(format_bytes(len(self._held) * PAGE), f"{rows:,}", f"{capacity:,}"),
            )

    def drop(self, tail: int) -> None:
        """Release the pages that only rows before the position `tail` need."""
        while self._held and self._held[self._first].until <= tail:
            self._pages.release(self._held.pop(self._first).page)
            self._first += 1
        self._head = max(self._head, self._first * PAGE)

    def append(self, rows: np.ndarray, frames: np.ndarray, position: int) -> np.ndarray:
        """Add the frames of rows that start at `position`. Returns a copy of the rows that refers to them here.

        If the disk refuses them, it raises and nothing has changed.
        """
        rows, start, self._limit = rows.copy(), self._head, None
        for name in ref_fields(rows.dtype):
            shift(rows[name], start)
        numbers = range(start // PAGE, -(-(start + len(frames)) // PAGE)) if len(frames) else range(0)
        new: dict[int, _Held] = {}
        try:
            for number in numbers:
                if number not in self._held:
                    new[number] = _Held(self._pages.take())
                first = max(number * PAGE, start)
                part = frames[first - start : (number + 1) * PAGE - start]
                self._pages.write((new.get(number) or self._held[number]).page, first % PAGE, part)
        except BaseException:
            for held in reversed(new.values()):
                self._pages.release(held.page)
            raise
        self._held.update(new)
        needed_from = np.minimum.accumulate(_first_addresses(rows)[::-1])[::-1]  # by each row and those after it
        for number in numbers:
            self._held[number].until = position + int(needed_from.searchsorted((number + 1) * PAGE))
        self._head += len(frames)
        return rows

    def lend(self, values: np.ndarray) -> np.ndarray:
        """Hold (N, bytes) frames that belong to no row until `end_loans`, and return references to them."""
        writer = BlobWriter(None, values.size)
        refs = writer.add_group(values)
        shift(refs, _PASSING + len(self._lent))
        self._lent = np.concatenate((self._lent, writer.finish()))
        return refs

    def end_loans(self) -> None:
        self._lent = NO_FRAMES

    def pixels(self, refs: np.ndarray, size: int) -> np.ndarray:
        """Decode the frames of `size` bytes that (N,) references name."""
        refs = refs.copy()
        return decode(refs, collect([refs], self.read), size)

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the bytes of some ascending ranges, joined."""
        own, pieces = int(starts.searchsorted(_PASSING)), []
        for start, stop in zip(starts[:own].tolist(), stops[:own].tolist(), strict=True):
            while start < stop:
                number, offset = divmod(start, PAGE)
                end = min(offset + stop - start, PAGE)
                pieces.append((self._held[number].page, offset, end))
                start += end - offset
        frames = self._pages.read(pieces) if pieces else NO_FRAMES
        if own == len(starts):
            return frames
        return np.concatenate((frames, ranges_of(self._lent)(starts[own:] - _PASSING, stops[own:] - _PASSING)))


def _first_addresses(rows: np.ndarray) -> np.ndarray:
    """Return the address of the first byte that each row needs."""
    parts = (rows[name] for name in ref_fields(rows.dtype))
    return np.min([np.where(refs["size"] > 0, refs["start"] - refs["base"], _NEVER) for refs in parts], 0)
