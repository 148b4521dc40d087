"""A run's numbered checkpoints. One is whole once its manifest is there, and that is written last."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distreplay.errors import CorruptError, InputError
from distreplay.files import read_manifest, replace_file, sync_folder, verify, write_data, write_manifest
from distreplay.loops.messages import LearnerState
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.saving import write_replay_manifest
from distreplay.replay.journal.folder import Below, Mirror, SegmentFolder, names_of
from distreplay.replay.journal.log import Notes
from distreplay.replay.journal.segment import Entry
from distreplay.replay.plan import BufferPlan
from distreplay.rpc import ActorHandle
from distreplay.weights import pack_weights, read_weights

FORMAT, VERSION = "distreplay-checkpoint", 2
MANIFEST, LEARNER, DIVERGED = "manifest.json", "learner.safetensors", "diverged"
ASIDE = "aside"  # beside `checkpoints`: what a recovery was in doubt of
OPENING = "000000"  # the checkpoint that a run's journal starts from. It goes once there is another.
SAVE_THREADS = 4  # shards that are written at once

log = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).exists():
            raise CorruptError(f"{folder} was cut short: it has no {MANIFEST}.")
        self.manifest = read_manifest(folder / MANIFEST, FORMAT, VERSION)
        self.replay = SavedReplay(folder)

    def learner_file(self) -> Path:
        return verify(self.folder, self.manifest["learner"])

    def learner(self) -> LearnerState:
        arrays, about = read_weights(self.learner_file())
        return LearnerState(about["updates"], arrays, self.manifest["learner_replay"])

    @property
    def diverged(self) -> bool:
        """Whether the run diverged after this checkpoint, so that the journal's later steps are left out."""
        return (self.folder / DIVERGED).exists()

    def mark_diverged(self) -> Path:
        text = "The run diverged after this checkpoint. Delete this file to resume with the steps that came later.\n"
        replace_file(self.folder / DIVERGED, text.encode())
        return self.folder / DIVERGED


class Checkpoints:
    def __init__(self, folder: os.PathLike[str], mirror: Mirror | None = None) -> None:
        self._location = folder
        self.segments = SegmentFolder(Below(folder, "chunks"), mirror)
        self._damaged: list[Path] = []

    @property
    def folder(self) -> Path:
        return Path(self._location)

    def newest(self, with_replay: bool = True) -> Checkpoint | None:
        """Return the newest whole checkpoint, warning of damaged newer ones; None if no save was ever completed.

        `with_replay` checks its replay, leaves out damaged segments, and adds the steps that the journal has had since.
        """
        problems = []
        self._damaged = []
        folders = self._numbered()
        for folder in reversed(folders):
            try:
                checkpoint = Checkpoint(folder)
                checkpoint.learner_file()
                if with_replay:
                    checkpoint.replay.recover(follow=not checkpoint.diverged)
            except CorruptError as error:
                problems.append(f"Checkpoint {folder.name} cannot be used: {error}")
                self._damaged.append(folder)
                continue
            for problem in problems:
                log.warning("%s Using checkpoint %s.", problem, folder.name)
            if with_replay and folder.name == OPENING and not any(entry["head"] for entry in checkpoint.replay.stores):
                return None  # the run has stored nothing, so it may as well start again
            return checkpoint
        if any(int(folder.name) > 1 or (folder / MANIFEST).exists() for folder in folders):
            raise InputError(f"{self.folder} has no whole checkpoint.\n" + "\n".join(problems))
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
    ) -> Checkpoint:
        """Write a checkpoint and keep the newest `keep`. A failure leaves the earlier ones as they were.

        `about` describes the agent, and `content` the run. `content` is called after the shards are written, so
        that its counters cover the steps that they hold. A shard that is None is saved as its log has it.
        """
        self._set_damaged_aside()
        numbers = [int(folder.name) for folder in self._numbered()]
        folder = self.folder / (OPENING if opening else f"{max(numbers, default=0) + 1:06d}")
        try:
            entries = self.segments.save(shards, notes, SAVE_THREADS)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            weights = pack_weights(learner.arrays, {**about, "updates": learner.updates})
            files = {"learner": write_data(folder / LEARNER, [weights]), "learner_replay": learner.replay}
            write_replay_manifest(folder, plan.describe(), entries, "../chunks")
            write_manifest(folder / MANIFEST, FORMAT, VERSION, {**content(), **files})
            sync_folder(self.folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            self._remove_unused_files()
            raise
        others = [other for other in self._numbered() if other != folder]
        kept = [other for other in reversed(others) if other.name != OPENING][: keep - 1]
        for old in (other for other in others if other not in kept):
            (old / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(old, ignore_errors=True)
        self._remove_unused_files()
        return Checkpoint(folder)

    def entries(self) -> list[Entry]:
        """Return what the checkpoints' manifests say of each shard. Raises OSError if one cannot be read just now."""
        entries = []
        for folder in self._numbered():
            try:
                entries += SavedReplay(folder).stores
            except CorruptError as error:
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
        return entries

    def _numbered(self) -> list[Path]:
        found = [path for path in self.folder.glob("[0-9]*") if path.name.isdecimal() and path.is_dir()]
        return sorted(found, key=lambda path: int(path.name))

    def _set_damaged_aside(self) -> None:
        """Rename damaged checkpoints and delete unfinished ones, so that they do not count among those kept."""
        while self._damaged:
            folder = self._damaged.pop()
            if (folder / MANIFEST).exists():
                shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
                folder.rename(folder.with_suffix(".damaged"))
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def _remove_unused_files(self) -> None:
        with contextlib.suppress(OSError):  # a manifest may be readable again later, and need its files then
            entries = self.entries()
            self.segments.keep_only(names_of(entries) | self.segments.left_behind(entries))
