"""A run's checkpoints. One is whole once its manifest is there, and that is written last.

A *full* checkpoint brings the shards' logs up to date and writes their priorities. A *recent* one has the same three
files, but takes the logs as they are, so it costs little more than the learner's state.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distreplay.checkpoint.names import CheckpointName
from distreplay.core.errors import CorruptError, InputError, Unreadable
from distreplay.core.files import (
    exists,
    list_folder,
    read_manifest,
    replace_file,
    sync_folder,
    verify,
    write_data,
    write_manifest,
)
from distreplay.core.rpc import ActorHandle
from distreplay.core.weights import pack_weights, read_agent
from distreplay.learning.messages import LearnerState
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.saving import write_replay_manifest
from distreplay.replay.journal.folder import Below, Mirror, SegmentFolder, names_of
from distreplay.replay.journal.log import Notes
from distreplay.replay.journal.segment import Entry
from distreplay.replay.plan import BufferPlan

FORMAT, VERSION = "distreplay-checkpoint", 3
MANIFEST, LEARNER, DIVERGED = "manifest.json", "learner.safetensors", "diverged"
SAVE_THREADS = 4  # shards that are written at once
RECENT_KEPT = 2

log = logging.getLogger(__name__)


class NoWholeCheckpoint(InputError):
    """A run has had checkpoints, but each of them is damaged."""


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not exists(folder / MANIFEST):
            raise CorruptError(f"{folder} was cut short: it has no {MANIFEST}.")
        self.manifest = read_manifest(folder / MANIFEST, FORMAT, VERSION)
        self.replay = SavedReplay(folder)
        name = CheckpointName.parse(folder.name)
        # Whether the run diverged after this checkpoint, so that all that came later is left out.
        self.diverged = name is not None and _is_marked(folder.parent, name)

    def learner_file(self) -> Path:
        return verify(self.folder, self.manifest["learner"])

    def learner(self) -> LearnerState:
        arrays, about = read_agent(self.learner_file())
        return LearnerState(about["updates"], arrays, self.manifest["learner_replay"])


@dataclass(frozen=True)
class _Content:
    weights: bytes
    manifest: Mapping[str, Any]
    replay: Mapping[str, Any]
    entries: list[Entry]


class Checkpoints:
    def __init__(self, folder: os.PathLike[str], mirror: Mirror | None = None) -> None:
        self._location = folder
        self.segments = SegmentFolder(Below(folder, "chunks"), mirror, depth=2)
        self.passed_over: list[str] = []  # by `newest`, as they are damaged or came after a divergence
        self._entries: dict[str, list[Entry]] = {}  # of each checkpoint whose manifest has been read

    @property
    def folder(self) -> Path:
        return Path(self._location)

    def names(self) -> dict[CheckpointName, str]:
        """Return the checkpoints' folders, oldest first."""
        found = {CheckpointName.parse(path.name): path.name for path in list_folder(self.folder)}
        return {name: found[name] for name in sorted(filter(None, found))}

    def newest_full(self) -> CheckpointName | None:
        return max((name for name in self.names() if name.full), default=None)

    def holds(self, name: CheckpointName) -> bool:
        """False only if the system says that the checkpoint's manifest is gone."""
        try:
            (self.folder / str(name) / MANIFEST).stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def newest(self, with_replay: bool = True) -> Checkpoint | None:
        """Return the newest whole checkpoint, warning of damaged newer ones; None if no save was ever completed.

        `with_replay` checks its replay, leaves out damaged segments, and adds the steps that the journal has had since.
        """
        problems = []
        self.passed_over = []
        names = self.names()
        for name, folder in reversed(names.items()):
            if name.recent and _is_marked(self.folder, name):
                self.passed_over.append(folder)
                continue
            try:
                checkpoint = self._open(folder, with_replay)
            except CorruptError as error:
                self.passed_over.append(folder)
                if name.full or exists(self.folder / folder / MANIFEST):  # or else it is being written, or was
                    problems.append(f"Checkpoint {folder} cannot be used: {error}")
                continue
            for problem in problems:
                log.warning("%s Using checkpoint %s.", problem, folder)
            if with_replay and name.is_opening and _has_stored_nothing(checkpoint):
                return None  # so it may as well start again
            return checkpoint
        if any(name.number > 1 or exists(self.folder / folder / MANIFEST) for name, folder in names.items()):
            raise NoWholeCheckpoint(f"{self.folder} has no whole checkpoint.\n" + "\n".join(problems))
        return None

    def save(
        self,
        learner: LearnerState,
        about: Mapping[str, Any],
        content: Callable[[], Mapping[str, Any]],
        plan: BufferPlan,
        shards: Sequence[ActorHandle | None],
        keep: int,
        notes: Notes = dict,
        opening: bool = False,
        recent: bool = False,
    ) -> Checkpoint:
        """Write a checkpoint and keep the newest `keep` full ones. A failure leaves the earlier ones as they were.

        `about` describes the agent, and `content` the run. `content` is called after the shards are written, so
        that its counters cover the steps that they hold. A shard that is None is saved as its log has it.
        """
        last = max(self.names(), default=CheckpointName(0))
        if recent:
            name = CheckpointName(last.number, last.recent + 1, full=False)
        else:
            name = CheckpointName(0 if opening else last.number + 1)
        try:
            entries = self.segments.save(shards, notes, SAVE_THREADS)
            weights = pack_weights(learner.arrays, {**about, "updates": learner.updates})
            files = _Content(weights, {**content(), "learner_replay": learner.replay}, plan.describe(), entries)
            self._write(name, files)
            kept = self._to_keep(name, keep)
            if name.full and not any(self._has_logs(other, entries) for other in kept if other != name):
                kept.add(self._write_spare(name, files))
            for other, folder in self.names().items():
                if other not in kept:
                    self._remove(folder)
        finally:
            self._remove_unused_files()
        return Checkpoint(self.folder / str(name))

    def mark_diverged(self, name: CheckpointName) -> Path:
        marker = self.marker(name)
        text = "The run diverged after this checkpoint. Delete this file to resume with all that came later.\n"
        replace_file(marker, text.encode())
        return marker

    def marker(self, name: CheckpointName) -> Path:
        """The file that makes a resume go back to a full checkpoint, and set aside all that came after it."""
        return self.folder / str(name) / DIVERGED

    def entries(self) -> list[Entry]:
        """Return what the checkpoints' manifests say of each shard. Raises Unreadable if one cannot be read now."""
        return [entry for folder in self.names().values() for entry in self._entries_of(folder)]

    def _open(self, folder: str, with_replay: bool) -> Checkpoint:
        checkpoint = Checkpoint(self.folder / folder)
        checkpoint.learner_file()
        if with_replay:
            checkpoint.replay.recover(follow=not checkpoint.diverged)
        return checkpoint

    def _entries_of(self, folder: str) -> list[Entry]:
        if folder not in self._entries:
            with contextlib.suppress(CorruptError):
                self._entries[folder] = SavedReplay(self.folder / folder).stores
        return self._entries.get(folder, [])

    def _has_logs(self, name: CheckpointName, entries: list[Entry]) -> bool:
        """Whether a checkpoint names the same logs as `entries`, so that it too leads to all of their steps."""
        try:
            theirs = self._entries_of(str(name))
        except Unreadable:
            return False
        return [entry["log"] for entry in theirs] == [entry["log"] for entry in entries]

    def _write(self, name: CheckpointName, content: _Content) -> None:
        self._remove(str(name))  # only an opening that no step followed is written twice
        folder = self.folder / str(name)
        try:
            folder.mkdir()
            learner = write_data(folder / LEARNER, [content.weights])
            write_replay_manifest(folder, content.replay, content.entries, "../chunks")
            write_manifest(folder / MANIFEST, FORMAT, VERSION, {**content.manifest, "learner": learner})
            sync_folder(self.folder)
        except BaseException:
            self._remove(str(name))
            raise
        self._entries[str(name)] = content.entries

    def _write_spare(self, of: CheckpointName, content: _Content) -> CheckpointName:
        """Write a full checkpoint a second time, as a torn file in it would otherwise cost the journal's steps."""
        spare = CheckpointName(of.number, full=False)
        try:
            self._write(spare, content)
        except OSError as error:
            log.warning("Checkpoint %s is saved, but its spare copy is not: %s.", of, error)
        return spare

    def _to_keep(self, new: CheckpointName, keep: int) -> set[CheckpointName]:
        """The newest full checkpoints, and the recent ones that stand in for `new` should it be torn."""
        names = list(self.names())
        full = [name for name in names if name.full]
        if new.full:
            full = [name for name in full if name == new or not name.is_opening][-keep:]
            recent = [name for name in names if name.recent and name.number == new.number - 1][-1:]
        else:
            recent = [name for name in names if not name.full][-RECENT_KEPT:]
        return {*full, *recent}

    def _remove(self, folder: str) -> None:
        (self.folder / folder / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.folder / folder, ignore_errors=True)
        self._entries.pop(folder, None)

    def _remove_unused_files(self) -> None:
        with contextlib.suppress(OSError, Unreadable):  # a manifest may be readable later, and need its files then
            entries = self.entries()
            self.segments.keep_only(names_of(entries) | self.segments.left_behind(entries))


def _is_marked(folder: Path, name: CheckpointName) -> bool:
    return exists(folder / str(CheckpointName(name.number)) / DIVERGED)


def _has_stored_nothing(checkpoint: Checkpoint) -> bool:
    """Steps that are in doubt or damaged count too, as a new start would delete their files."""
    replay = checkpoint.replay
    return not (checkpoint.diverged or replay.damaged or any(entry["head"] for entry in replay.stores))
