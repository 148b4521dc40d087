"""The files of a spool, and which run each belongs to.

run.json, policy.onnx    the run that the spool is used for, and its newest policy
frozen.part              the first bytes of that policy's file, if it has frozen weights
*.steps, *.back          what is still to be sent to it
layouts/                 the dtypes of the records
other-runs/ID/           the same for each other run that it still holds steps for
refused/, damaged/       what was set aside
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import secrets
from dataclasses import replace
from pathlib import Path

import numpy as np

from distreplay.client import format_1
from distreplay.client.pieces import STEPS, TAKE_BACK, Piece, parse
from distreplay.client.proof import prove
from distreplay.client.protocol import NO_ID, RunDescription
from distreplay.client.records import record_dtype
from distreplay.client.stamp import StampedPolicy
from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import (
    exists,
    list_folder,
    make_folder,
    make_synced_folder,
    move_aside,
    read_bytes,
    read_manifest,
    replace_file,
    retried,
    write_manifest,
)

FORMAT = "distreplay spool"
VERSION = 2
DESCRIPTION = "run.json"
POLICY = "policy.onnx"
FROZEN = "frozen.part"
KEPT_POLICIES = 3

log = logging.getLogger(__name__)


class SpoolFolder:
    """It is locked from when it is made until `close`."""

    def __init__(self, path: Path, token: str) -> None:
        self.path = make_folder(path)
        self.refused = path / "refused"
        self.damaged = path / "damaged"
        self.other_runs = path / "other-runs"
        self._layouts = path / "layouts"
        self.name = secrets.token_hex(8)  # by which the run knows the spool over all its clients
        self.dtypes: dict[str, np.dtype] = {}  # by the name of their layout
        self._token = token
        self._saved_fingerprint: str | None = None  # of the token with which the saved run was joined
        self._saved_frozen: str | None = None  # the name of the frozen part that this client last read or wrote
        try:
            self._lock = (path / ".lock").open("w")
        except OSError as error:
            raise InputError(f"Cannot write to the spool {path}: {error.strerror}. Choose another.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise InputError(f"The spool {path} is in use by another client. Give each its own.") from None

    def close(self) -> None:
        self._lock.close()

    def saved_run(self) -> RunDescription | None:
        """The run that the spool was last used for."""
        return self._description(self.path)

    def has_token_of(self, saved: RunDescription) -> bool:
        """False if the spool's saved run was joined with another token than this client's."""
        return self._saved_fingerprint in (None, self._fingerprint(saved))

    def policy_of(self, run: RunDescription) -> StampedPolicy | None:
        """The newest policy of that run which the spool has."""
        found = []
        for folder in (self.path, *self._folders_of(run)):
            policy = self._policy(folder)
            if policy and (policy.run == run.id or (policy.run == NO_ID and self._is_for(folder, run))):
                found.append(replace(policy, run=run.id))
        return max(found, key=lambda policy: policy.updates, default=None)

    def save_policy(self, policy: StampedPolicy) -> None:
        """Save a policy. Its frozen part is written only if the folder does not have that already."""
        frozen = self.path / FROZEN
        if policy.frozen_name and not (policy.frozen_name == self._saved_frozen and exists(frozen)):
            self._saved_frozen = None
            replace_file(frozen, bytes(policy.frozen))
        self._saved_frozen = policy.frozen_name
        replace_file(self.path / POLICY, policy.to_file()[len(policy.frozen) :])
        if not policy.frozen_name:
            frozen.unlink(missing_ok=True)

    def take_up(self, run: RunDescription) -> list[Piece]:
        """Make this the spool of `run`, and return its pieces with their sizes. Other runs' files are moved aside."""
        policy = self.policy_of(run)
        if not self._is_for(self.path, run):
            self._put_away()
        sources = self._folders_of(run)
        for folder in (self.path, *sources):
            self._collect(folder, run)
        if policy:
            self.save_policy(policy)
        self.add_layout(record_dtype(run))
        description = {"name": self.name, "token_fingerprint": self._fingerprint(run), "run": run.to_json()}
        write_manifest(self.path / DESCRIPTION, FORMAT, VERSION, description)
        for folder in sources:
            _remove_emptied(folder)
        for scratch in list_folder(self.path, ".*.part"):  # of a client that was killed while it wrote one
            scratch.unlink()
        self._name_other_runs()
        self._forget_old_policies()
        return [piece for path in _queued(self.path) if (piece := self._sized(path))]

    def add_layout(self, dtype: np.dtype) -> str:
        """Save a dtype under a name that is also its checksum, and return that."""
        text = json.dumps([[name, dtype[name].base.str, dtype[name].shape] for name in dtype.names or ()]).encode()
        layout = _layout_name(text)
        path = self._layouts / f"{layout}.json"
        if not exists(path) or read_bytes(path) != text:
            make_synced_folder(self._layouts)
            replace_file(path, text)
        self.dtypes[layout] = dtype
        return layout

    def size(self) -> int:
        """The bytes of all steps in the spool, also of those that were set aside."""
        total = 0
        for folder in (self.path, self.refused, self.damaged, *list_folder(self.other_runs)):
            for path in list_folder(folder, f"*{STEPS}"):
                with contextlib.suppress(CorruptError):
                    total += retried(path, path.stat).st_size
        return total

    def _fingerprint(self, run: RunDescription) -> str:
        """It tells tokens apart, and gives away no more than a proof does."""
        return prove(self._token, run.id, "", b"spool")

    def _folders_of(self, run: RunDescription) -> list[Path]:
        """The folders in other-runs/ that are this run's."""
        folders = [folder for folder in list_folder(self.other_runs) if self._owner(folder) in (run.id, NO_ID)]
        return [folder for folder in folders if self._is_for(folder, run)]

    def _is_for(self, folder: Path, run: RunDescription) -> bool:
        if saved := self._description(folder):
            return run.continues(saved)
        owner = self._owner(folder)
        return owner == run.id or (owner == NO_ID and run.began_without_id)

    def _owner(self, folder: Path) -> str:
        """The id of the run whose description and policy a folder has."""
        if folder != self.path:
            return folder.stem
        if saved := self._description(folder):
            return saved.id
        policy = self._policy(folder)
        return policy.run if policy else NO_ID

    def _put_away(self) -> None:
        """Move the files of the spool's last run. The description goes last, as it says whose they are."""
        owner = self._owner(self.path)
        folder = self.other_runs / owner
        if owner == NO_ID and exists(folder / DESCRIPTION):  # that may be another run's
            folder = self.other_runs / f"{NO_ID}.{secrets.token_hex(4)}"
        for path in _queued(self.path):
            piece = parse(path)
            if piece and piece.run != owner:
                _move(path, self.other_runs / piece.run)
            elif piece or format_1.is_old_piece(path):
                _move(path, folder)
        for name in (FROZEN, POLICY, DESCRIPTION):
            if exists(self.path / name):
                _move(self.path / name, folder)

    def _collect(self, folder: Path, run: RunDescription) -> None:
        """Bring the files of `run` from a folder to the top, under its id and in today's format."""
        saved = self._description(folder)
        if saved:
            self.add_layout(record_dtype(saved))
        takes_no_id = run.began_without_id and (saved is None or run.continues(saved))
        for path in _queued(folder):
            piece = parse(path)
            if format_1.is_old_piece(path):
                self._convert(path, saved, run)
            elif piece is None:
                self._set_aside(path, "is not named as a client names its files")
            elif piece.run == run.id or (piece.run == NO_ID and takes_no_id):
                path.replace(self.path / replace(piece, run=run.id).name)
            else:
                _move(path, self.other_runs / piece.run)

    def _convert(self, path: Path, saved: RunDescription | None, run: RunDescription) -> None:
        data = read_bytes(path)
        if saved is None and len(data) % format_1.record_bytes(run):
            self._set_aside(path, "has lost its description, and does not fit the run's")
            return
        layout = self.add_layout(record_dtype(saved or run))
        piece, content = format_1.convert_piece(path.name, data, saved or run, run.id, layout)
        replace_file(self.path / piece.name, content)
        path.unlink()

    def _sized(self, path: Path) -> Piece | None:
        """The piece in a file, or None if the layout of its records is lost."""
        piece = parse(path)
        assert piece
        if piece.kind == STEPS and piece.layout not in self.dtypes:
            source = self._layouts / f"{piece.layout}.json"
            text = read_bytes(source) if exists(source) else b""
            if _layout_name(text) != piece.layout:
                self._set_aside(path, f"cannot be read, as {source} is missing or damaged")
                return None
            self.dtypes[piece.layout] = np.dtype([(name, kind, tuple(shape)) for name, kind, shape in json.loads(text)])
        piece.size = retried(path, path.stat).st_size
        return piece

    def _description(self, folder: Path) -> RunDescription | None:
        path = folder / DESCRIPTION
        if not exists(path):
            return None
        if old := format_1.read_description(read_bytes(path)):
            policy = self._policy(folder)  # an old client keeps the stamp of a run that has an id
            return replace(old, id=policy.run) if policy else old
        try:
            manifest = read_manifest(path, FORMAT, VERSION)
        except CorruptError:
            self._set_aside(path, "is damaged")
            return None
        if folder == self.path:
            self.name = manifest["name"]
            self._saved_fingerprint = manifest.get("token_fingerprint")
        return RunDescription.from_json(manifest["run"])

    def _policy(self, folder: Path) -> StampedPolicy | None:
        path = folder / POLICY
        if not exists(path):
            return None
        file = read_bytes(path)
        policy = StampedPolicy.from_file(file)
        if policy is None and exists(folder / FROZEN):
            policy = StampedPolicy.from_file(read_bytes(folder / FROZEN) + file)
            if policy and folder == self.path:
                self._saved_frozen = policy.frozen_name
        if policy is None and _has_old_description(folder):
            policy = format_1.read_policy(file)
        if policy is None:
            self._saved_frozen = None
            self._set_aside(path, "is damaged")
        return policy

    def _set_aside(self, path: Path, why: str) -> None:
        log.warning("%s %s. It is now %s.", path, why, move_aside(path, self.damaged))

    def _name_other_runs(self) -> None:
        for folder in list_folder(self.other_runs):
            if count := len(list_folder(folder, f"*{STEPS}")):
                log.warning(
                    "%s holds %d episodes or pieces of another run. They go to that run when a client connects to it "
                    "with this spool. Delete the folder if that run is over.",
                    folder,
                    count,
                )

    def _forget_old_policies(self) -> None:
        """Of the runs that have all their steps, only the last few keep a policy here."""
        done = [folder for folder in list_folder(self.other_runs) if folder.is_dir() and not _queued(folder)]
        for folder in sorted(done, key=os.path.getmtime)[:-KEPT_POLICIES]:
            _remove_emptied(folder)


def _queued(folder: Path) -> list[Path]:
    return [path for path in list_folder(folder) if path.suffix in (STEPS, TAKE_BACK)]


def _has_old_description(folder: Path) -> bool:
    path = folder / DESCRIPTION
    return exists(path) and format_1.read_description(read_bytes(path)) is not None


def _layout_name(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:12]


def _move(path: Path, folder: Path) -> None:
    make_synced_folder(folder)
    os.replace(path, folder / path.name)


def _remove_emptied(folder: Path) -> None:
    """Remove a folder of other-runs/ that has no steps left."""
    for name in (FROZEN, POLICY, DESCRIPTION):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # somebody has put a file of their own there
        folder.rmdir()
