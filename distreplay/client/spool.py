"""The queue in which an outside actor keeps each step, on disk, from when it is taken until the run has it."""

import contextlib
import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from distreplay.client.pieces import TAKE_BACK, Piece, episode_salt, new_actor, parse, put_in_order
from distreplay.client.protocol import RunDescription
from distreplay.client.records import record_dtype, seal
from distreplay.client.spool_folder import SpoolFolder
from distreplay.client.stamp import StampedPolicy
from distreplay.client.stretches import Stretch, read_piece
from distreplay.core.errors import InputError, SpoolFull
from distreplay.core.files import list_folder, make_synced_folder, sync_folder
from distreplay.core.pieces import PieceCutter

_ONLY_ENV = np.array([0])
_NO = np.array([False])

log = logging.getLogger(__name__)


@dataclass
class _Episode:
    actor: str
    salt: int
    stop: int = 0  # the actor's number after its last step
    firsts: set[int] = field(default_factory=set)  # those at which the run is told that an episode begins


class Spool:
    """The caller's thread writes, and the sender's thread takes the pieces that are `ready`, oldest first."""

    run: RunDescription  # from `use_for` on

    def __init__(self, folder: Path, max_bytes: int, token: str = "") -> None:
        self.files = SpoolFolder(folder, token)
        self.folder = folder
        self.ready: deque[Piece] = deque()
        self.damaged_steps = 0
        self._max_bytes = max_bytes
        self._bytes = 0
        self._open: Piece | None = None
        self._played: _Episode | None = None  # the last that has a step
        self._unscored: set[int] = set()  # the salts of the episodes that are damaged
        self._taken_back: set[int] = set()
        self._unsynced: set[Path] = set()
        self._closed = False
        self._moving = threading.RLock()  # held while files are moved or deleted
        self._counting = threading.Lock()  # held only for an instant, as each step needs it

    def use_for(self, run: RunDescription) -> None:
        """Take up what earlier clients left for this run, and record for it from now on. No episode may be open."""
        dtype = record_dtype(run)
        self._piece_steps = self._steps_in_a_piece(run, dtype.itemsize)
        with self._moving:
            self.ready.clear()
            try:
                found = self.files.take_up(run)
                self._layout = self.files.add_layout(dtype)
            except OSError as error:
                raise SpoolFull(f"Cannot write to the spool {self.folder}: {error.strerror}.") from None
            pieces = put_in_order(found, self.files.dtypes, run.lookahead)
            for piece in set(found) - set(pieces):  # each has only observations, or copies of another's steps
                self._path(piece).unlink()
            if self._played and not run.continues(self.run):
                self._played = None
            self.run = run
            self.dtype = dtype  # of its records
            self._actor = new_actor()
            self._count = 0
            self._recent: deque[np.ndarray] = deque(maxlen=run.history + run.lookahead + 1)
            self._unscored = {kept.salt for path in list_folder(self.files.damaged) if (kept := parse(path))}
            self._taken_back = {piece.salt for piece in pieces if piece.kind == TAKE_BACK}
            self._bytes = self.files.size()
            self.ready.extend(pieces)

    def close(self) -> None:
        """From now on nothing in the folder changes, also if an answer of the run is still to come."""
        with self._moving:
            self._closed = True
            self.files.close()

    @property
    def last(self) -> np.ndarray | None:
        """The newest record of the episode that is open."""
        return self._recent[-1] if self._open else None

    @property
    def waiting(self) -> int:
        """The steps that the run has not confirmed."""
        return sum(piece.steps for piece in (*self.ready, self._open) if piece)

    def begin(self, record: np.ndarray) -> None:
        self.end()
        self._recent.clear()
        self._recent.append(record)
        piece_steps = self._piece_steps if self.run.piece_steps else None
        self._cutter = PieceCutter(1, piece_steps, self.run.history, self.run.lookahead)
        self._cutter.begin(_ONLY_ENV, _ONLY_ENV)
        self._cut_is_due = False
        self._open = self._new_piece(self._count, 0, episode_salt(self._actor, self._count), [record])

    def add(self, record: np.ndarray) -> None:
        """Write a step. It is on its way to the disk when this returns, so it outlives the process."""
        piece = self._open
        assert piece
        if self._cut_is_due:
            piece = self._cut_piece(piece)
        elif self.run.piece_steps is None and piece.steps >= self._piece_steps:
            piece = self._cut_whole_episode(piece)
        self._write(piece, [record])
        self._recent.append(record)
        piece.steps += 1
        self._count += 1
        if record["step"] == 1:
            self._played = _Episode(piece.actor, piece.salt, firsts={piece.first})
        assert self._played
        self._played.stop = self._count
        if record["terminated"] or record["truncated"]:
            self.end()
            return
        self._cutter.step(_ONLY_ENV, _NO, _NO)
        if self._cutter.take():
            self._cut_is_due = True
            with contextlib.suppress(SpoolFull):  # the next step tries again, and says so
                self._cut_piece(piece)

    def end(self) -> None:
        """Close the open episode where it is."""
        if self._open and self._recent[-1]["rerecord"]:
            self.take_back()
        else:
            self._close_piece()

    def take_back(self) -> bool:
        """Have the run set aside the last episode that has a step. Returns False if there is none."""
        episode = self._played
        if episode is None:
            return False
        if episode.salt in self._taken_back:
            return True
        self._taken_back.add(episode.salt)
        marks = [self._take_back_mark(episode, first) for first in sorted(episode.firsts)]
        for mark in marks:
            with contextlib.suppress(OSError):  # on a full disk it still reaches the run, while this client lives
                self._path(mark).touch()
                with self._counting:
                    self._unsynced.add(self._path(mark))
        if self._open and self._open.salt == episode.salt:
            self._close_piece()
        self.ready.extend(marks)
        return True

    def read(self, piece: Piece) -> list[Stretch]:
        """The sound steps of a piece that the run has not answered for. Any damage is counted and named, once."""
        reading = read_piece(self._path(piece), piece, self.files.dtypes[piece.layout], self.run)
        with self._moving:
            if reading.damaged and not piece.damaged and piece in tuple(self.ready):
                self._note_damage(piece, reading.lost)
            episode = self._played
            if episode and episode.salt == piece.salt and self.run.piece_steps is None:
                episode.firsts = episode.firsts | {stretch.first for stretch in reading.stretches}
        return [stretch for stretch in reading.stretches if stretch.first >= piece.done]

    def tensors(self, piece: Piece, stretch: Stretch) -> dict[str, np.ndarray]:
        return stretch.tensors(piece.salt not in self._unscored, piece.salt in self._taken_back)

    def confirm(self, piece: Piece) -> None:
        """Let go of the oldest piece, as the run has all its sound steps. A damaged file is kept."""
        with self._moving:
            if not self._is_oldest(piece):
                return
            if piece.damaged:
                self._move(piece, self.files.damaged / piece.name)
            else:
                self._delete(piece)
            self.ready.popleft()

    def set_aside(self, piece: Piece, kept: Path) -> None:
        """Move the oldest piece, which the run has refused, to `kept`."""
        own_bytes = (1 + piece.before + piece.steps) * self.files.dtypes[piece.layout].itemsize
        with self._moving:
            if self._is_oldest(piece):
                self._move(piece, kept)
                if own_bytes < piece.size:  # it ends in copies of the next piece's steps
                    os.truncate(kept, own_bytes)
                self.ready.popleft()

    def save_policy(self, run: RunDescription, policy: StampedPolicy) -> None:
        """Keep a policy for the next client, if the spool is used for its `run`."""
        with self._moving, contextlib.suppress(OSError):  # the disk's room is for steps first
            if not self._closed and run.continues(self.run):
                self.files.save_policy(policy)

    def policy_of(self, run: RunDescription) -> StampedPolicy | None:
        with self._moving:
            return None if self._closed else self.files.policy_of(run)

    def sync(self) -> None:
        """Have what was written outlive a power cut."""
        with self._counting:
            paths, self._unsynced = self._unsynced, set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())
        if paths:
            sync_folder(self.folder)

    def _steps_in_a_piece(self, run: RunDescription, record_bytes: int) -> int:
        """A piece must leave room for the next, or the spool would be full before anything could be sent."""
        fitting = self._max_bytes // record_bytes
        repeated = 1 + run.history + run.lookahead if run.piece_steps else 0
        if fitting < 2 * (repeated + 1):
            raise InputError(
                f"spool_bytes={self._max_bytes:,} is too small for this run, whose steps take {record_bytes:,} bytes "
                f"each. Give at least {2 * (repeated + 1) * record_bytes:,}, and more to outlast a cut link."
            )
        if run.piece_steps:
            return min(run.piece_steps, max(fitting // 4 - repeated, 1))
        return run.max_episode_steps or fitting

    def _cut_piece(self, piece: Piece) -> Piece:
        """Go on in the cutter's new piece. Its own steps so far stay in the old one too, as that one's lookahead."""
        steps = int(self._cutter.own_steps()[0])
        before = int(self._cutter.before[0])
        records = list(self._recent)[-(before + steps + 1) :]
        following = self._new_piece(self._count - steps, before, piece.salt, records)
        following.steps = steps
        piece.steps -= steps
        piece.continues = True
        self._cut_is_due = False
        self._open = following
        self.ready.append(piece)
        return following

    def _cut_whole_episode(self, piece: Piece) -> Piece:
        """Go on in a piece that the run will store as another episode."""
        if self.run.stacks:
            raise InputError(
                f"The run takes whole episodes of up to {piece.steps:,} steps, so this one ends here. For longer "
                "ones, raise its env.max_episode_steps or ingest.max_message_bytes, and its replay.capacity."
            )
        following = self._new_piece(self._count, 0, piece.salt, [self._recent[-1]])
        assert self._played
        self._played.firsts = self._played.firsts | {following.first}
        self._open = following
        self.ready.append(piece)
        return following

    def _close_piece(self) -> None:
        piece, self._open = self._open, None
        if piece and piece.steps:
            self.ready.append(piece)
        elif piece:
            self._delete(piece)

    def _take_back_mark(self, episode: _Episode, first: int) -> Piece:
        mark = self._piece(episode.stop, 0, episode.stop - first, episode.salt)
        return replace(mark, actor=episode.actor, kind=TAKE_BACK)

    def _piece(self, first: int, before: int, start: int, salt: int) -> Piece:
        return Piece(
            actor=self._actor, first=first, before=before, start=start, salt=salt, run=self.run.id, layout=self._layout
        )

    def _new_piece(self, first: int, before: int, salt: int, records: Sequence[np.ndarray]) -> Piece:
        piece = self._piece(first, before, int(records[0]["step"]), salt)
        try:
            self._write(piece, records)
        except SpoolFull:
            self._path(piece).unlink(missing_ok=True)
            raise
        return piece

    def _write(self, piece: Piece, records: Sequence[np.ndarray]) -> None:
        size = len(records) * self.dtype.itemsize
        if self._bytes + size > self._max_bytes:
            self._require_room(size)
        path = self._path(piece)
        try:
            with path.open("ab") as file:
                for record in records:
                    file.write(seal(record, piece.salt))
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(path, piece.size)
            raise _full(f"Cannot write to the spool {self.folder}: {error.strerror}.") from None
        piece.size += size
        with self._counting:
            self._bytes += size
            self._unsynced.add(path)

    def _require_room(self, size: int) -> None:
        with self._moving:
            self._bytes = self.files.size()  # the user may have deleted what was set aside
            kept = self._bytes - sum(piece.size for piece in (*self.ready, self._open) if piece)
        if self._bytes + size > self._max_bytes:
            cause = f"The spool {self.folder} is at its limit of {self._max_bytes:,} bytes."
            if kept > 0:
                cause += f" {kept:,} are in refused/, damaged/ or other-runs/, until you move or delete them."
            elif self._open and not self.ready:
                cause += f" This episode fills it with {self._open.steps:,} steps. For longer ones, raise spool_bytes."
            raise _full(cause)

    def _note_damage(self, piece: Piece, lost: list[range]) -> None:
        piece.damaged = True
        self._unscored.add(piece.salt)
        count = sum(map(len, lost))
        self.damaged_steps += count
        named = ", ".join(f"{steps[0]} to {steps[-1]}" if len(steps) > 1 else str(steps[0]) for steps in lost[:10])
        log.warning(
            "%s is damaged, which costs %d steps%s and its episode's score. The rest is sent, and the file then moves "
            "to %s.",
            self._path(piece),
            count,
            f" ({named}{', ...' if len(lost) > 10 else ''})" if lost else "",
            self.files.damaged,
        )

    def _is_oldest(self, piece: Piece) -> bool:
        """False if the spool was closed, or taken up anew, while the piece was on its way."""
        return not self._closed and bool(self.ready) and self.ready[0] is piece

    def _path(self, piece: Piece) -> Path:
        return self.folder / piece.name

    def _move(self, piece: Piece, target: Path) -> None:
        make_synced_folder(target.parent)
        with contextlib.suppress(FileNotFoundError):
            self._path(piece).replace(target)

    def _delete(self, piece: Piece) -> None:
        self._path(piece).unlink(missing_ok=True)
        with self._counting:
            self._bytes -= piece.size


def _full(cause: str) -> SpoolFull:
    return SpoolFull(
        f"{cause} This step was not recorded, and the episode ends before it. Wait with flush(), and then reset."
    )
