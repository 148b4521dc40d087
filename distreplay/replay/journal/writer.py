"""The journal: threads that flush the shards' logs about once a second, and tell each shard what is safe."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from distreplay.core.errors import ActorLost, InputError, RunError
from distreplay.core.rpc import ActorHandle
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.journal.log import SEGMENT_BYTES, Notes, ShardLog
from distreplay.replay.journal.segment import Entry, in_log_order, stop_of
from distreplay.replay.storage.shard import Shard

FLUSH_SECONDS = 1.0
QUICK_SECONDS = 0.02  # the least between two flushes
HURRY_SECONDS = 0.2

logger = logging.getLogger(__name__)


class Journal:
    """Keeps the logs in `segments` close behind the shards. A push is acknowledged once a flush has written it.

    `handle_of` gives a shard's handle, or None while it cannot be called. Each shard has a thread, so a silent one
    holds up no other. Start it only once a manifest names the logs, as a recovery finds the segments from there.
    """

    def __init__(
        self,
        segments: SegmentFolder,
        shards: int,
        handle_of: Callable[[int], ActorHandle[Shard] | None],
        notes: Notes = dict,
        seconds: float = FLUSH_SECONDS,
    ) -> None:
        self._writers = [_Writer(segments, shard, handle_of, notes, seconds) for shard in range(shards)]
        self._segments = segments
        self.started = False

    def start(self) -> None:
        if not self.started:
            self.started = True
            self._segments.path.mkdir(parents=True, exist_ok=True)
            for writer in self._writers:
                writer.start()

    @property
    def error(self) -> Exception | None:
        """Why a flush failed, until one succeeds. Any but an OSError is not expected to pass."""
        return next(filter(None, (writer.error for writer in self._writers)), None)

    def lag(self, now: float) -> float:
        """For how many seconds the store has kept rows waiting that were taken from a shard."""
        return max(now - (writer.log.writing_since or now) for writer in self._writers)

    def final_entry(self, shard: int) -> Entry | None:
        """What a lost shard will come back with. None: a write or an upload of its last rows has yet to end."""
        writer = self._writers[shard]
        if writer.log.saving or (entry := writer.log.entry) is None:
            return None
        return entry if not self._segments.mirror or writer.has_uploaded(entry) else None

    def hurry(self) -> None:
        """Flush without pause for a moment, as someone is waiting for acknowledgements."""
        for writer in self._writers:
            if not writer.error:
                writer.hurried_until = time.monotonic() + HURRY_SECONDS
                writer.wake.set()

    def close(self) -> None:
        for writer in self._writers:
            writer.closed = True
            writer.wake.set()
        for writer in self._writers if self.started else ():
            writer.thread.join()


class _Writer:
    """The journal's thread for one shard."""

    def __init__(
        self,
        segments: SegmentFolder,
        shard: int,
        handle_of: Callable[[int], ActorHandle[Shard] | None],
        notes: Notes,
        seconds: float,
    ) -> None:
        self._segments, self._shard, self._handle_of, self._notes = segments, shard, handle_of, notes
        self._seconds = seconds
        self.thread = threading.Thread(target=self._run, name=f"journal {shard}", daemon=True)
        self.wake = threading.Event()
        self.closed, self.hurried_until = False, 0.0
        self.error: Exception | None = None
        self._confirmed: Entry = {}  # the log as the shard was last told of it
        self._merged: list[str] = []  # segments that the last merge replaced. A reader of the live log may want them.

    @property
    def log(self) -> ShardLog:
        return self._segments.log(self._shard)

    def start(self) -> None:
        assert self.log.entry
        self._confirmed = {**self.log.entry, "incarnation": None}  # the store has that much, but no shard was told
        self.thread.start()

    def has_uploaded(self, entry: Entry) -> bool:
        return entry["flush"] == self._confirmed["flush"]

    def _run(self) -> None:
        pause, began = QUICK_SECONDS, time.monotonic()
        while True:
            self.wake.wait(0 if began < self.hurried_until else began + pause - time.monotonic())
            time.sleep(max(began + QUICK_SECONDS - time.monotonic(), 0))
            self.wake.clear()
            if self.closed:
                return
            before, began, written = began, time.monotonic(), 0
            if handle := self._handle_of(self._shard):
                written = self._try_flush(handle)
            elif not self.error:  # it is not the store that is being waited for
                self.log.writing_since = None
            # Senders keep what is not acknowledged, so at a high rate the flushes come a segment apart.
            pause = min(self._seconds, (began - before) * SEGMENT_BYTES / max(written, 1))

    def _try_flush(self, handle: ActorHandle[Shard]) -> int:
        try:
            written = self._flush(handle)
        except ActorLost:
            self.log.writing_since = None
            return 0
        except Exception as error:
            if self.error is None and not self.closed:
                logger.error("The journal cannot write shard %d: %s. It keeps trying.", self._shard, error)
            self.error = error
            with contextlib.suppress(InputError, RunError):
                handle.call(Shard.acknowledge, 0, str(error), lasting=not isinstance(error, OSError)).result()
            return 0
        if self.error:
            logger.warning("The journal writes shard %d again.", self._shard)
        self.error = None
        return written

    def _flush(self, handle: ActorHandle[Shard]) -> int:
        """Write and acknowledge what is new, and delete what that makes needless. Returns the bytes written."""
        segments, old = self._segments, self._confirmed
        entry = self.log.flush(handle, self._notes)
        if not self.error and all(entry[key] == old[key] for key in ("incarnation", "flush", "head")):
            self.log.writing_since = None
            return 0
        had, has = ({segment["file"]: segment for segment in one["chunks"]} for one in (old, entry))
        new = in_log_order(has.keys() - had.keys())
        if segments.mirror:
            segments.mirror.upload_files(segments.path / name for name in new)
        self.log.writing_since = None
        handle.call(Shard.acknowledge, entry["head"]).result()
        self._confirmed, dropped = entry, had.keys() - has.keys()
        needless = [name for name in dropped if stop_of(had[name]) <= entry["tail"]]
        # One that was dropped as damaged stays until a checkpoint, since its name shows that its flush was whole.
        rewritten = min((has[name]["start"] for name in new), default=entry["head"])
        if merged := sorted(name for name in dropped.difference(needless) if stop_of(had[name]) > rewritten):
            needless, self._merged = needless + self._merged, merged
        segments.release(needless)
        return sum(has[name]["bytes"] for name in new)
