"""The folder that holds the logs of a buffer's shards."""

import contextlib
import logging
import os
import re
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from distreplay.core.errors import CorruptError, Unreadable
from distreplay.core.files import exists, list_folder, make_synced_folder, move_aside, read_bytes, replace_file
from distreplay.core.rpc import ActorHandle
from distreplay.replay.journal.log import Notes, ShardLog
from distreplay.replay.journal.scrub import Scrubber
from distreplay.replay.journal.segment import Entry, SegmentName, check_segment
from distreplay.replay.storage.shard import Shard

ASIDE = "aside"  # the folder for what a recovery is in doubt of. Nothing in it is ever deleted.
NAMES_SHOWN = 3
_ARRAY = re.compile(r"(rows|priorities)-[0-9a-f]{16}\.npy")  # priorities, or a chunk of format 1

logger = logging.getLogger(__name__)


class Mirror(Protocol):
    """Where files must also be before they count as written, such as a bucket. Its methods may raise OSError."""

    def upload_files(self, paths: Iterable[Path]) -> None:
        """Copy, in order, those that it does not have yet."""

    def delete_files(self, paths: Iterable[Path]) -> None: ...


@dataclass(frozen=True)
class Below(os.PathLike[str]):
    """A path below one that may change, as a live run's folder does when it is renamed."""

    folder: os.PathLike[str]
    name: str

    def __fspath__(self) -> str:
        return os.path.join(self.folder, self.name)


class SegmentFolder:
    """A file stays while a shard's log or a manifest lists it. Its owner says what the manifests list."""

    def __init__(self, path: os.PathLike[str], mirror: Mirror | None = None, depth: int = 1) -> None:
        """`path` lies `depth` levels below the folder that has `aside`."""
        self._location = path
        self._depth = depth
        self.mirror = mirror
        self._logs: dict[int, ShardLog] = {}
        self._pinned: set[str] = set()  # what manifests list, or are about to
        self._pinning = threading.Lock()
        self._scrubber = Scrubber()

    @property
    def path(self) -> Path:
        return Path(self._location)

    @property
    def aside(self) -> Path:
        return self.path.parents[self._depth - 1] / ASIDE / self.path.name

    def copy_aside(self, names: Iterable[str]) -> list[Path]:
        """Keep copies of damaged files, and return them.

        The files themselves stay until a save no longer needs them, as a segment's name counts its steps and shows
        that its flush was whole.
        """
        copies = []
        for name in names:
            if exists(self.path / name) and not exists(self.aside / name):
                make_synced_folder(self.aside)
                replace_file(self.aside / name, read_bytes(self.path / name))
                copies.append(self.aside / name)
        return copies

    def move_strays_aside(self, entries: Sequence[Entry]) -> list[Path]:
        """Move aside the files that these entries neither list nor have a log for, and return their new paths.

        They were written for a manifest that is lost, so a save must not take them for leftovers.
        """
        listed = names_of(entries)
        logs = {entry["log"] for entry in entries}
        moved = []
        for path in list_folder(self.path):
            name = SegmentName.parse(path.name)
            stray = name.log not in logs if name else _ARRAY.fullmatch(path.name)
            if stray and path.name not in listed:
                moved.append(move_aside(path, self.aside))
        return moved

    def log(self, shard: int) -> ShardLog:
        return self._logs.get(shard) or self._logs.setdefault(shard, ShardLog(self._location, self._note_sound))

    def adopt(self, shard: int, entry: Entry | None, same_log: bool = False) -> None:
        """Go on from the segments that a shard was loaded from, or with None from nothing.

        New segments belong to a new log, which no manifest names yet, unless they are for the `same_log`.
        """
        self._logs.pop(shard, None)
        log = self.log(shard)
        if entry and same_log:
            log.id, log.flushes = entry["log"], entry["flush"]
        if entry:
            log.entry = {**entry, "log": log.id, "flush": log.flushes}
            for segment in entry["chunks"]:
                self._note_sound(segment["file"])

    def save(self, handles: Sequence[ActorHandle[Shard] | None], notes: Notes = dict, threads: int = 1) -> list[Entry]:
        """Bring each log up to date, with all priorities, and mend what is damaged. Returns entries for a manifest.

        Each shard is saved as it was when its turn came. One whose handle is None is saved as its log has it.
        """

        def save_one(log: ShardLog, handle: ActorHandle[Shard] | None) -> Entry:
            with log.lock if handle else contextlib.nullcontext():
                if handle:
                    log.flush(handle, notes, checkpoint=True)
                with self._pinning:
                    entry = log.entry
                    assert entry
                    self._pinned |= names_of([entry])
            return entry

        self.path.mkdir(parents=True, exist_ok=True)
        self._mend(handles)
        logs = [self.log(shard) for shard in range(len(handles))]
        if threads == 1:
            return list(map(save_one, logs, handles))
        with ThreadPoolExecutor(threads, "save") as pool:
            return list(pool.map(save_one, logs, handles))

    def keep_only(self, listed: Collection[str]) -> None:
        """Delete every file but those that manifests have `listed`, and those that a log holds or is writing."""
        present = [path.name for path in list_folder(self.path)]
        entries = {log.id: log.entry for log in list(self._logs.values())}
        self.pin_only(listed)
        used = self._pinned | names_of(filter(None, entries.values()))
        flushed = {log: entry["flush"] if entry else 0 for log, entry in entries.items()}
        for file in present:
            name = SegmentName.parse(file.removeprefix(".").removesuffix(".part"))
            finished = name and name.flush <= flushed.get(name.log, name.flush)
            if file not in used and (finished or _ARRAY.fullmatch(file)):
                self._delete(file)

    def left_behind(self, entries: Iterable[Entry]) -> set[str]:
        """Return the segments that came after these entries in logs that no shard writes now, as after resharding."""
        live = {log.id for log in list(self._logs.values())}
        ended = {entry["log"]: entry["flush"] for entry in entries if entry["log"] not in live}
        names = (SegmentName.parse(path.name) for log in ended for path in list_folder(self.path, f"rows-{log}-*"))
        return {str(name) for name in names if name and name.flush > ended[name.log]}

    def pin_only(self, listed: Collection[str]) -> None:
        """Say which files the manifests list."""
        with self._pinning:
            self._pinned = set(listed)

    def release(self, names: Iterable[str]) -> None:
        """Delete segments that a log has dropped, here and in the mirror, unless a manifest lists them."""
        with self._pinning:
            unused = [name for name in names if name not in self._pinned]
        for name in unused:
            self._delete(name)
        if self.mirror:
            self.mirror.delete_files(self.path / name for name in unused)

    def _mend(self, handles: Sequence[ActorHandle[Shard] | None]) -> None:
        """Look for damaged segments, and write their rows again from the shards."""
        segments = {
            segment["file"]: (self.log(shard), handle, segment)
            for shard, handle in enumerate(handles)
            if handle and (entry := self.log(shard).entry)
            for segment in entry["chunks"]
        }
        stamps = {name: self._stamp(name) for name in segments}
        mended = 0
        for name in self._scrubber.due(stamps):
            log, handle, segment = segments[name]
            try:
                check_segment(self.path, segment)
                self._scrubber.sound(name, stamps[name])
            except Unreadable as error:  # the next save reads it again
                logger.warning("%s", error)
            except CorruptError as error:
                with log.lock:
                    if not log.entry or segment not in log.entry["chunks"]:  # the journal has just dropped it
                        continue
                    mended += 1
                    if mended <= NAMES_SHOWN:
                        logger.warning("%s Its %s are written again from the shard.", error, content_of(segment))
                    with contextlib.suppress(Unreadable):
                        self.copy_aside([name])
                    log.rewrite(handle, segment)
        if mended > NAMES_SHOWN:
            logger.warning("%d more segments were written again.", mended - NAMES_SHOWN)

    def _stamp(self, name: str) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            return (status := (self.path / name).stat()).st_size, status.st_ctime_ns
        return None

    def _note_sound(self, name: str) -> None:
        if stamp := self._stamp(name):
            self._scrubber.sound(name, stamp)

    def _delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        self._scrubber.forget(name)


def files_of(entries: Iterable[Mapping[str, Any]]) -> list[Entry]:
    return [file for entry in entries for file in (*entry["chunks"], *entry["priorities"].values())]


def names_of(entries: Iterable[Mapping[str, Any]]) -> set[str]:
    return {file["file"] for file in files_of(entries)}


def content_of(segment: Mapping[str, Any]) -> str:
    """Say how much a segment holds. A chunk of format 1 has no count of its steps."""
    return f"{segment['steps']:,} steps" if "steps" in segment else f"{segment['rows']:,} observations"
