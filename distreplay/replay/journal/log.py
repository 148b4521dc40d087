"""One shard's log: the segments that hold its rows, and the writing of new ones."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.errors import RunError
from distreplay.core.files import sync_folder, write_data
from distreplay.core.rpc import ActorHandle
from distreplay.replay.journal.npy import npy_header
from distreplay.replay.journal.segment import Entry, SegmentName, overlay, steps_in, stop_of, write_segment
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.unsaved import SaveRequest

SEGMENT_BYTES = 8_000_000  # about the most that one holds
MERGE_COUNT, SMALL_SHARE = 32, 1 / 8  # that many segments in a row, each under that share of the most, become one
STALLED = "The save stalled for so long that a shard dropped steps it had yet to write."

Notes = Callable[[], Mapping[str, Any]]


@dataclass
class _Save:
    """One reading of a shard, and the files that it has written."""

    handle: ActorHandle[Shard]
    request: SaveRequest
    written: list[str] = field(default_factory=list)


class ShardLog:
    """Writes a shard's rows in *flushes*. A flush brings the log up to one state of the shard, wholly or not at all.

    `entry` describes the shard as of the last flush, as a manifest does. It is replaced and never changed, so it can
    be read at any time. Whoever writes the log, or loads a shard from it, holds `lock`.
    """

    def __init__(self, folder: os.PathLike[str], on_write: Callable[[str], None]) -> None:
        self.lock = threading.RLock()
        self.entry: Entry | None = None
        self.id = secrets.token_hex(6)
        self.flushes = 0  # those that failed too, so that no name is used twice
        self.writing_since: float | None = None  # set when a flush has something to write; the journal clears it
        self.saving = False  # whether a shard is being read, so that `entry` may be about to change
        self._location = folder
        self._on_write = on_write

    @property
    def _folder(self) -> Path:
        return Path(self._location)

    def flush(self, handle: ActorHandle[Shard], notes: Notes = dict, checkpoint: bool = False) -> Entry:
        """Write the rows that the log lacks, while the shard goes on serving. Returns the new `entry`.

        A `checkpoint` also writes all priorities as they are now. What `notes` returns is kept in each segment.
        """
        # Between checkpoints, another thread may be adding rows to a shard that is in this process.
        with self.lock, self._saving(handle, copy=not handle.remote and not checkpoint) as save:
            old = self.entry or {"head": 0, "chunks": [], "priorities": {}}
            since = old["head"] if checkpoint else _merge_from(old)
            state, block = handle.call(Shard.begin_save, save.request, since, priorities=checkpoint).result()
            priorities, chunks, tail, head = old["priorities"], old["chunks"], state["tail"], state["head"]
            if block or state.get("priorities"):  # a checkpoint's slow write holds up the journal too
                self.writing_since = self.writing_since or time.monotonic()
            if checkpoint:
                priorities = {name: self._write_priorities(save, name, tail, head) for name in state.pop("priorities")}
            if block:
                # No sender outlives the process that writes the log, so a recovery from files needs no `pushes`.
                about = {"state": {key: state[key] for key in state if key != "pushes"}, "notes": notes()}
                new = self._write_rows(save, block, max(since, tail), head, about)
                chunks = [entry for entry in overlay(chunks, new) if stop_of(entry) > tail]
            if save.written:
                sync_folder(self._folder)
            self.entry = {**state, "log": self.id, "flush": self.flushes, "chunks": chunks, "priorities": priorities}
            return self.entry

    def rewrite(self, handle: ActorHandle[Shard], damaged: Entry) -> None:
        """Replace a segment by those of its rows that the shard still holds."""
        with self.lock, self._saving(handle, copy=False) as save:
            assert self.entry
            start, stop = damaged["start"], stop_of(damaged)
            state, block = handle.call(Shard.begin_save, save.request, start, stop).result()
            if block:  # or else they have been evicted, and the next flush drops the segment
                new = self._write_rows(save, block, max(start, state["tail"]), stop, {})
                sync_folder(self._folder)
                self.entry = {**self.entry, "flush": self.flushes, "chunks": overlay(self.entry["chunks"], new)}

    @contextlib.contextmanager
    def _saving(self, handle: ActorHandle[Shard], copy: bool) -> Iterator[_Save]:
        """Yield a save. If it fails, nothing is left of it in the folder or the shard."""
        save = _Save(handle, SaveRequest(secrets.randbits(62), SEGMENT_BYTES, copy))
        self.saving = True
        try:
            yield save
        except BaseException:
            for name in reversed(save.written):
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()
            with contextlib.suppress(RunError):  # nor is the answer awaited, as the shard may be why the save failed
                handle.call(Shard.end_save, save.request.id)
            raise
        finally:
            self.saving = False

    def _write_rows(
        self, save: _Save, block: Block | None, start: int, stop: int, about: Mapping[str, Any]
    ) -> list[Entry]:
        """Write the rows from position `start` up to `stop`. `block` holds the first of them."""
        self.flushes += 1
        segments = []
        while block:
            count = len(block.rows)
            name = SegmentName(self.id, self.flushes, start, count, steps_in(block.rows), part=start + count < stop)
            segments.append(write_segment(self._folder, name, block, about))
            save.written.append(str(name))
            self._on_write(str(name))
            if not name.part:
                return segments
            start += count
            block = save.handle.call(Shard.export, save.request.id).result()
        raise TimeoutError(STALLED)

    def _write_priorities(self, save: _Save, name: str, tail: int, head: int) -> Entry:
        left = head - tail

        def parts() -> Iterator[Any]:
            nonlocal left
            yield npy_header("<f8", (left,))
            while left:
                if (values := save.handle.call(Shard.export_priorities, save.request.id, name).result()) is None:
                    return
                left -= len(values)
                yield values.view(np.uint8)

        save.written.append(f"priorities-{secrets.token_hex(8)}.npy")
        file = write_data(self._folder / save.written[-1], parts())
        if left:
            raise TimeoutError(STALLED)
        return {**file, "start": tail, "rows": head - tail}


def _merge_from(entry: Entry) -> int:
    """Return where a flush begins: at the log's head, or before a run of small segments, which a slow env leaves.

    A run ends at a hole, as the episodes that run into one are cut short only while it shows. It takes whole flushes,
    as a recovery ignores the other segments of a flush whose last one is gone.
    """
    chunks = entry["chunks"]
    first, start = len(chunks), entry["head"]
    while first and _is_small(chunks[first - 1]) and stop_of(chunks[first - 1]) == start:
        first -= 1
        start = chunks[first]["start"]
    while 0 < first < len(chunks) and (name := SegmentName.parse(chunks[first - 1]["file"])) and name.part:
        first += 1
    return chunks[first]["start"] if len(chunks) - first >= MERGE_COUNT else entry["head"]


def _is_small(segment: Entry) -> bool:
    return segment["bytes"] < SEGMENT_BYTES * SMALL_SHARE
