"""A run's numbered checkpoints. One is whole once its manifest is there, and that is written last."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distreplay.errors import CorruptError, InputError
from distreplay.files import read_manifest, sync_folder, verify, write_data, write_manifest
from distreplay.loops.messages import LearnerState
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.saving import ChunkPool, files_of, write_replay_manifest
from distreplay.replay.plan import BufferPlan
from distreplay.rpc import ActorHandle
from distreplay.weights import pack_weights, read_weights

FORMAT, VERSION = "distreplay-checkpoint", 1
MANIFEST, LEARNER = "manifest.json", "learner.safetensors"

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


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pool = ChunkPool(folder / "chunks")
        self._damaged: list[Path] = []

    def newest(self, with_replay: bool = True) -> Checkpoint | None:
        """Return the newest whole checkpoint, warning of damaged newer ones; None if no save was ever completed."""
        problems = []
        self._damaged = []
        folders = self._numbered()
        for folder in reversed(folders):
            try:
                checkpoint = Checkpoint(folder)
                checkpoint.learner_file()
                if with_replay:
                    checkpoint.replay.verify()
            except CorruptError as error:
                problems.append(f"Checkpoint {folder.name} cannot be used: {error}")
                self._damaged.append(folder)
                continue
            for problem in problems:
                log.warning("%s Using checkpoint %s.", problem, folder.name)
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
        shards: Sequence[ActorHandle | dict[str, Any]],
        keep: int,
    ) -> Checkpoint:
        """Write a checkpoint and keep the newest `keep`. A failure leaves only what was there before.

        `about` describes the agent, and `content` the run. `content` is called after the shards are written, so
        that its counters cover the steps that they hold.
        """
        self._set_damaged_aside()
        numbers = [int(folder.name) for folder in self._numbered()]
        folder = self.folder / f"{max(numbers, default=0) + 1:06d}"
        known = dict(self.pool.known)
        try:
            entries = self.pool.save(shards, plan.layout)
            folder.mkdir()
            weights = pack_weights(learner.arrays, {**about, "updates": learner.updates})
            files = {"learner": write_data(folder / LEARNER, [weights]), "learner_replay": learner.replay}
            write_replay_manifest(folder, plan.describe(), entries, "../chunks")
            write_manifest(folder / MANIFEST, FORMAT, VERSION, {**content(), **files})
            sync_folder(self.folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            self.pool.known = known
            self._remove_unused_chunks()
            raise
        for old in self._numbered()[:-keep]:
            (old / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(old, ignore_errors=True)
        self._remove_unused_chunks()
        return Checkpoint(folder)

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

    def _remove_unused_chunks(self) -> None:
        used: set[str] = set()
        for folder in self._numbered():
            try:
                used.update(file["file"] for file in files_of(SavedReplay(folder).stores))
            except CorruptError as error:
                if isinstance(error.__context__, OSError):
                    return  # it may be readable again later, and need its chunks then
        self.pool.keep_only(used)
