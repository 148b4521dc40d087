"""The folder in which an outside actor keeps each step from when it is taken until the run has it."""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distreplay.client.protocol import RunDescription
from distreplay.client.records import Records
from distreplay.errors import InputError, SpoolFull
from distreplay.files import make_folder, replace_file, sync_folder


@dataclass
class Piece:
    """A file of records: an episode, or a part of a long one. Each start of a client is an actor with a new name."""

    path: Path
    actor: str
    first: int  # how many steps the actor took before this piece's own
    before: int  # steps that it repeats before those
    steps: int = 0
    continues: bool = False
    size: int = 0
    policy_updates: int | None = None


class Spool:
    """The caller's thread writes, and the sender's thread takes the pieces that are `ready`, oldest first."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self._max_bytes = make_folder(folder), max_bytes
        self.policy, self._description = folder / "policy.onnx", folder / "run.json"
        self._lock_file = (folder / ".lock").open("w")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            raise InputError(f"The spool {folder} is in use by another client. Give each its own.") from None
        self.ready: deque[Piece] = deque()
        self._actor, self._count = _new_actor(), 0
        self._open: Piece | None = None
        self._unsynced: set[Path] = set()
        self._bytes, self._counting = 0, threading.Lock()

    def saved_run(self) -> RunDescription | None:
        """The description of the run that the spool was last used with."""
        if not self._description.exists():
            return None
        try:
            return RunDescription.from_json(json.loads(self._description.read_bytes()))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._description} is damaged ({error}). Choose another spool.") from None

    def use_for(self, run: RunDescription) -> None:
        """Take up the files that an earlier client left. While there are any, their layout of records stays."""
        saved, files = self.saved_run(), sorted(self.folder.glob("*.steps"))
        if files and not (saved and run.takes_steps_of(saved)):
            raise InputError(
                f"The spool {self.folder} holds steps for a run with other spaces or another agent. Connect it to "
                "that run, or choose another spool."
            )
        if run != saved and not files:
            self.policy.unlink(missing_ok=True)
            replace_file(self._description, json.dumps(run.to_json()).encode())
        self.run, self.records = run, Records(saved if files and saved else run)
        self._recent: deque[np.ndarray] = deque(maxlen=run.history + run.lookahead + 1)
        self._recover(files)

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
        self._open = self._new_piece(self._count, 0, [record])

    def add(self, record: np.ndarray, policy_updates: int | None = None) -> None:
        """Write a step. It is on its way to the disk when this returns, so it outlives the process."""
        run, piece = self.run, self._open
        assert piece
        self._write(piece, record.tobytes())
        self._recent.append(record)
        piece.policy_updates = policy_updates
        piece.steps, self._count = piece.steps + 1, self._count + 1
        if record["terminated"] or record["truncated"]:
            self.end()
        elif run.piece_steps and piece.steps >= run.piece_steps + run.lookahead:
            with contextlib.suppress(SpoolFull):  # the next step says so
                before = len(self._recent) - 1 - run.lookahead
                self._open = self._new_piece(self._count - run.lookahead, before, list(self._recent))
                self._open.steps, piece.steps, piece.continues = run.lookahead, piece.steps - run.lookahead, True
                self.ready.append(piece)

    def end(self) -> None:
        """Close the open episode where it is."""
        piece, self._open = self._open, None
        if piece and piece.steps:
            self.ready.append(piece)
        elif piece:
            self._remove(piece)

    def tensors(self, piece: Piece) -> dict[str, np.ndarray] | None:
        """A piece as it goes into a message, or None if its file no longer has it."""
        try:
            records = np.fromfile(piece.path, self.records.dtype, count := piece.size // self.records.dtype.itemsize)
        except FileNotFoundError:
            return None
        if len(records) < count:
            return None
        tensors = self.records.tensors(records, piece.before, piece.steps, piece.continues)
        if "return" in tensors and piece.policy_updates is not None:
            tensors["policy_updates"] = np.array(piece.policy_updates, np.int64)
        return tensors

    def confirm(self) -> None:
        """Delete the oldest piece, which the run has stored."""
        self._remove(self.ready[0])
        self.ready.popleft()

    def set_aside(self) -> Path:
        """Move the oldest piece out of the way. It gets an actor of its own, or later ones would make it a repeat."""
        piece = self.ready[0]
        kept = make_folder(self.folder / "refused") / _file_name(_new_actor(), 0, piece.before)
        with contextlib.suppress(FileNotFoundError):
            own = (1 + piece.before + piece.steps) * self.records.dtype.itemsize
            os.truncate(piece.path.rename(kept), min(own, kept.stat().st_size))
        self.confirm()
        return kept

    def sync(self) -> None:
        """Have what was written outlive a power cut."""
        with self._counting:
            paths, self._unsynced = self._unsynced, set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())
        if paths:
            sync_folder(self.folder)

    def close(self) -> None:
        self._lock_file.close()

    def _new_piece(self, first: int, before: int, records: list[np.ndarray]) -> Piece:
        piece = Piece(self.folder / _file_name(self._actor, first, before), self._actor, first, before)
        try:
            self._write(piece, b"".join(record.tobytes() for record in records))
        except SpoolFull:
            piece.path.unlink(missing_ok=True)
            raise
        return piece

    def _write(self, piece: Piece, data: bytes) -> None:
        refusal = "This step was not recorded, and the episode ends before it. Wait with flush(), and then reset."
        if self._bytes + len(data) > self._max_bytes:
            raise SpoolFull(f"The spool {self.folder} is at its limit of {self._max_bytes:,} bytes. {refusal}")
        try:
            with piece.path.open("ab") as file:
                file.write(data)
        except OSError as error:
            raise SpoolFull(f"Cannot write to the spool {self.folder}: {error.strerror}. {refusal}") from None
        with self._counting:
            piece.size, self._bytes = piece.size + len(data), self._bytes + len(data)
            self._unsynced.add(piece.path)

    def _remove(self, piece: Piece) -> None:
        piece.path.unlink(missing_ok=True)
        with self._counting:
            self._bytes -= piece.size

    def _recover(self, files: list[Path]) -> None:
        """A piece's own steps end where those of the next begin. A tail that was cut or left blank is left out."""
        dtype, pieces = self.records.dtype, []
        for path in files:
            try:
                actor, first, before = path.stem.split("_")
                piece = Piece(path, actor, int(first), int(before))
            except ValueError:
                raise InputError(f"{path} is not named as a client names its files. Move it away.") from None
            numbers = np.fromfile(path, dtype, path.stat().st_size // dtype.itemsize)["step"]
            count = int(np.append(numbers - numbers[:1] == np.arange(len(numbers)), False).argmin())
            piece.size, piece.steps = count * dtype.itemsize, count - 1 - piece.before
            if piece.steps > 0:
                pieces.append(piece)
            else:
                path.unlink()
        for piece, following in itertools.pairwise(pieces):
            if following.actor == piece.actor and following.first <= piece.first + piece.steps:
                piece.steps = following.first - piece.first
                piece.continues = bool(np.fromfile(following.path, dtype, 1)["step"][0] + following.before)
        self.ready.extend(pieces)
        self._bytes = sum(piece.size for piece in pieces)


def _new_actor() -> str:
    return f"{int(time.time())}-{secrets.token_hex(6)}"


def _file_name(actor: str, first: int, before: int) -> str:
    return f"{actor}_{first:012d}_{before}.steps"
