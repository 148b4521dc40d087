"""Keeping a bucket up to date with a run's local copy, in an order that is safe to cut off at any point."""

import contextlib
import itertools
import json
import logging
import os
import queue
import threading
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from distreplay.checkpoint.bucket import Bucket, Lease
from distreplay.checkpoint.folder import EVENTS, OWN_FILES
from distreplay.checkpoint.store import MANIFEST
from distreplay.core.errors import RunError, Unreadable
from distreplay.core.files import move_aside, write_data
from distreplay.replay.io import saving
from distreplay.replay.journal.folder import ASIDE, names_of
from distreplay.replay.journal.scrub import Scrubber
from distreplay.replay.journal.segment import SegmentName, in_log_order, is_damaged

SPARE_MANIFEST = f"spare-{saving.MANIFEST}"  # a second copy, in a buffer's own journal
UNSENT = "unsent-"  # the files in which loggers keep their points for a resume
DELETE_THREADS = 4  # a delete takes three requests, and every flush may leave one to do
RECHECK_SECONDS = 1.0  # between checks of the lease, within a series of writes or deletes

Stamp = tuple[int, int]  # a file's size and time

log = logging.getLogger(__name__)


class Uploads:
    """Files are named by their path below the copy, which is also their name in the bucket.

    Any thread may call these methods. The journal's calls never wait for a checkpoint's upload or for a delete.
    """

    def __init__(self, copy: os.PathLike[str], bucket: Bucket, lease: Lease) -> None:
        self._copy = copy
        self._bucket = bucket
        self._lease = lease
        self._sent: dict[str, Stamp] = {}  # each local file as it was when the bucket got it
        self._listed: dict[str, set[str]] = {}  # the chunks that each replay manifest in the bucket lists
        self._taken: set[str] = set()  # the names in the bucket's `aside`
        self._aside_as: dict[str, str] = {}  # the name there of each file in the copy's `aside`
        self._scrubber = Scrubber()
        self._busy: dict[str, threading.Lock] = {}  # held while that file is written or deleted
        self._sending_logs = threading.Lock()
        self._sending_all = threading.Lock()
        self._deletes: queue.Queue[str | None] = queue.Queue()
        self._queued: set[str] = set()
        self._deleters: list[threading.Thread] = []

    def start(self, downloaded: Iterable[str], in_bucket: Iterable[str]) -> None:
        """Begin with a copy whose `downloaded` files are the same as the bucket's."""
        copy = Path(self._copy)
        self._taken = set(filter(is_aside, in_bucket))
        for name in downloaded:
            data = (copy / name).read_bytes() if name.endswith(saving.MANIFEST) else b""
            self._note_sent(name, _stamp(copy / name), data)
        for _ in range(DELETE_THREADS):
            self._deleters.append(threading.Thread(target=self._delete_queued, name="bucket deletes", daemon=True))
            self._deleters[-1].start()

    def close(self) -> None:
        """Wait for the deletes that are queued."""
        for _ in self._deleters:
            self._deletes.put(None)
        while self._deleters:
            self._deleters.pop().join()

    def send(self, names: Iterable[str]) -> None:
        """Upload those of these files that the bucket lacks, in order."""
        self._lease.check()
        for name in names:
            self._send(name)

    def send_logs(self, events: bool = True) -> None:
        """Upload what has been set aside, and then the files that belong to no checkpoint."""
        with self._sending_logs:
            self._lease.check()
            names = run_files(Path(self._copy))
            self._send_aside()  # listed later, so that it has what any of these files has replaced
            for name in names:
                if not _is_saved(name) and not is_aside(name) and (events or not name.startswith(EVENTS)):
                    self._send(name)

    def send_all(self) -> None:
        """Upload what is new, manifests last. Then delete what the run has dropped, manifests first.

        The run may go on saving meanwhile. Only a new numbered checkpoint, or a buffer's save, has the bucket listed.
        """
        with self._sending_all:
            sent = {name for name in list(self._sent) if not is_aside(name)}
            dropped = sorted(sent.difference(run_files(Path(self._copy))))
            checkpoints = self._read_new_checkpoints()
            full_save = any(map(_marks_full_save, checkpoints))
            if full_save:
                self._forget_damaged()
            self.send_logs(events=full_save)
            chunks = filter(is_chunk, run_files(Path(self._copy)))
            missed = [name for name in in_log_order(chunks) if not self._send(name)]
            for name in sorted(checkpoints, key=lambda name: (name.endswith(MANIFEST), name.endswith(".json"))):
                self._write(name, *checkpoints[name])
            if not missed and set(self._listed).difference(dropped):  # the bucket has a checkpoint that stays
                self._delete_dropped(dropped)

    def delete_soon(self, names: Iterable[str]) -> None:
        """Queue deletes. A file that a manifest in the bucket still lists is left for a later `send_all`."""
        listed = list(self._listed.values())
        for name in names:
            if name not in self._queued and not any(_last_part(name) in chunks for chunks in listed):
                self._queued.add(name)
                self._deletes.put(name)

    def _read_new_checkpoints(self) -> dict[str, tuple[Stamp, bytes]]:
        """Read the unsent files of whole checkpoints at once, as the run may drop one before it is uploaded."""
        copy = Path(self._copy)
        names = [name for name in run_files(copy) if _is_saved(name) and not is_chunk(name)]
        found: dict[str, tuple[Stamp, bytes]] = {}
        for folder, group in itertools.groupby(names, _folder_of):
            files = list(group)
            if folder and f"{folder}/{MANIFEST}" not in files:  # it is being written
                continue
            with contextlib.suppress(FileNotFoundError):
                stamps = {name: _stamp(copy / name) for name in files}
                changed = [name for name in files if stamps[name] != self._sent.get(name)]
                found |= {name: (stamps[name], (copy / name).read_bytes()) for name in changed}
        return found

    def _send(self, name: str) -> bool:
        """Upload a file unless the bucket has it. Returns False if the run has dropped it meanwhile."""
        if name in self._sent and SegmentName.parse(_last_part(name)):  # a segment never changes
            return True
        with self._busy.setdefault(name, threading.Lock()):
            path = Path(self._copy, name)
            try:
                stamp = _stamp(path)
                sent = self._sent.get(name)
                # A file of priorities grows while it is written. Any other change to a chunk is damage.
                if sent and (sent == stamp or (is_chunk(name) and sent[0] >= stamp[0])):
                    return True
                data = path.read_bytes()
            except FileNotFoundError:
                return False
            self._write(name, stamp, data)
        return True

    def _send_aside(self) -> None:
        copy = Path(self._copy)
        for name in run_files(copy, ASIDE):
            stamp = _stamp(copy / name)
            if stamp == self._sent.get(name):
                continue
            if not self._aside_as:
                log.warning("What is set aside in %s goes to %s/%s.", copy / ASIDE, self._bucket.uri, ASIDE)
            if name not in self._aside_as:
                self._aside_as[name] = self._take_free_name(name)
            self._lease.check(RECHECK_SECONDS)
            self._bucket.write(self._aside_as[name], (copy / name).read_bytes())
            self._sent[name] = stamp

    def _take_free_name(self, name: str) -> str:
        """The copy lacks what earlier starts set aside, so a name that is free there may be taken in the bucket."""
        path = PurePosixPath(name)
        numbered = (str(path.with_stem(f"{path.stem}.{count}")) for count in itertools.count(2))
        free = next(one for one in itertools.chain([name], numbered) if one not in self._taken)
        self._taken.add(free)
        return free

    def _write(self, name: str, stamp: Stamp, data: bytes) -> None:
        self._lease.check(RECHECK_SECONDS)
        self._bucket.write(name, data)
        self._note_sent(name, stamp, data)

    def _note_sent(self, name: str, stamp: Stamp, data: bytes) -> None:
        self._sent[name] = stamp
        if is_chunk(name):
            self._scrubber.sound(name, stamp[0])
        elif _last_part(name) == saving.MANIFEST:
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # a recovery reports damage
                self._listed[name] = names_of(json.loads(data)["stores"])

    def _forget(self, name: str) -> None:
        self._sent.pop(name, None)
        self._listed.pop(name, None)
        self._scrubber.forget(name)

    def _delete_dropped(self, dropped: list[str]) -> None:
        copy = Path(self._copy)
        folders = {_folder_of(name) for name in dropped if _is_saved(name) and not is_chunk(name)}
        for folder in sorted(folder for folder in folders if folder and not (copy / folder).exists()):
            self._lease.check(RECHECK_SECONDS)
            self._bucket.remove(f"{folder}/{MANIFEST}")
            self._bucket.remove_folder(folder)
            for name in list(self._sent):
                if name.startswith(f"{folder}/"):
                    self._forget(name)
        moved_aside = {stamp for name, stamp in self._sent.copy().items() if is_aside(name)}
        for name in dropped:
            if is_chunk(name):
                self.delete_soon([name])
            elif _is_saved(name) or name.startswith(UNSENT) or self._sent.get(name) in moved_aside:
                self._delete(name)

    def _delete_queued(self) -> None:
        while name := self._deletes.get():
            try:
                self._delete(name)
            except (OSError, RunError):  # the next `send_all` queues these again
                self._queued.clear()
            self._queued.discard(name)

    def _delete(self, name: str) -> None:
        with self._busy.setdefault(name, threading.Lock()):
            wanted = name in self._queued or not is_chunk(name)
            if wanted and name in self._sent and not Path(self._copy, name).exists():
                self._lease.check(RECHECK_SECONDS)
                self._bucket.remove(name)
                self._forget(name)
        self._busy.pop(name, None)

    def _forget_damaged(self) -> None:
        """Count as not sent what the bucket has lost, and the chunks that are damaged there, which are set aside."""
        sent = [name for name in list(self._sent) if not is_aside(name)]
        sizes = self._bucket.sizes() if sent else {}
        for name in sent:
            if name not in sizes and not is_chunk(name):
                self._forget(name)
        for name in self._scrubber.due({name: sizes.get(name) for name in sent if is_chunk(name)}):
            path = Path(self._copy, name)
            with contextlib.suppress(FileNotFoundError, Unreadable):
                ours = path.read_bytes()
                theirs = self._bucket.read(name)
                if theirs == ours:
                    self._scrubber.sound(name, len(ours))
                elif _stamp(path) == self._sent.get(name) and not is_damaged(path):
                    log.warning("%s/%s is damaged, and is uploaded again.", self._bucket.uri, name)
                    if theirs is not None:
                        self._set_aside(path.name, theirs)
                    self._sent.pop(name, None)

    def _set_aside(self, name: str, data: bytes) -> None:
        scratch = Path(self._copy, ".damaged", name)
        scratch.parent.mkdir(exist_ok=True)
        write_data(scratch, [data])
        move_aside(scratch, Path(self._copy, ASIDE))


def run_files(copy: Path, below: str = "") -> list[str]:
    """Return the names of a run's files in a local folder, with those of each subfolder together."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    names = []
    for folder, folders, files in os.walk(copy / below, onerror=fail):
        prefix = "" if Path(folder) == copy else f"{Path(folder).relative_to(copy).as_posix()}/"
        folders[:] = sorted(name for name in folders if is_run_file(prefix + name))
        names += [prefix + name for name in sorted(files) if is_run_file(prefix + name)]
    return names


def is_run_file(name: str) -> bool:
    """Whether a run or a buffer's journal writes this file. Anything else in the bucket is not fetched or touched."""
    top = name.partition("/")[0]
    ours = top in (*OWN_FILES, saving.MANIFEST, SPARE_MANIFEST, saving.DATA_FOLDERS[0]) or top.startswith(
        (EVENTS, UNSENT)
    )
    return ours and not _last_part(name).startswith(".")


def is_aside(name: str) -> bool:
    return name.startswith(f"{ASIDE}/")


def is_chunk(name: str) -> bool:
    """Whether a file is a segment or holds priorities."""
    return "/chunks/" in f"/{name}" and not is_aside(name)


def _is_saved(name: str) -> bool:
    """Whether a file is part of a checkpoint or a saved buffer, and so must not be uploaded ahead of its turn."""
    in_checkpoint = name.startswith("checkpoints/") and _folder_of(name) != "checkpoints"
    return in_checkpoint or is_chunk(name) or name in (saving.MANIFEST, SPARE_MANIFEST)


def _marks_full_save(name: str) -> bool:
    return name == saving.MANIFEST or (name.endswith(MANIFEST) and _last_part(_folder_of(name)).isdecimal())


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def _last_part(name: str) -> str:
    return name.rpartition("/")[2]


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
