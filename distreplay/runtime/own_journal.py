"""The journal of a `ShardedReplay` in the user's own loop. Its folder is a saved buffer that stays up to date."""

import contextlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from distreplay.checkpoint.mirrored import run_folder
from distreplay.checkpoint.uploads import SPARE_MANIFEST
from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import exists, list_folder, move_aside, read_bytes, read_manifest, replace_file
from distreplay.core.rpc import ActorHandle
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.saving import DATA_FOLDERS, FORMAT, MANIFEST, VERSION, save_replay
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.journal.writer import Journal
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ray.joining import session
from distreplay.runtime.watched import WatchedHandle

log = logging.getLogger(__name__)


class OwnJournal:
    """Locks a folder or a bucket. `saved` is what it held, with all that an earlier journal wrote there."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise InputError(f"journal must be a folder or a bucket's URI, not {location!r}.")
        self.folder = run_folder(location)
        self.folder.setting = "journal"
        if self.folder.holds_run():
            raise InputError(f"{self.folder.name} holds a run. Choose another folder for the journal.")
        self.segments = SegmentFolder(self.folder.path / DATA_FOLDERS[0], self.folder)
        self._handles: Sequence[ActorHandle[Shard]] = ()
        self._closed = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.folder).record_holder()
            self.saved = self._open_saved()
            if self.saved and self.saved.data != self.segments.path.resolve():
                raise InputError(f"{self.folder.name} is a run's checkpoint. Choose another folder for the journal.")
            if not self.saved and list_folder(self.segments.path, "rows-*"):  # the first save would delete them
                raise InputError(
                    f"{self.folder.name} holds steps in {DATA_FOLDERS[0]}, but no {MANIFEST}, so it is a run's "
                    "checkpoints or a damaged save. Choose another folder for the journal."
                )
            if self.saved:
                self.saved.recover(follow=self.saved.has_journal)
            self._exit = stack.pop_all()

    def start(self, handles: Sequence[ActorHandle[Shard]], description: Mapping[str, Any]) -> None:
        self._handles = handles
        self._keep_doubtful_files()
        self.save(description)
        for handle in handles:
            handle.call(Shard.acknowledge, 0).result()
        self.writer = Journal(self.segments, len(handles), self._watched)
        self._exit.callback(self.writer.close)
        self.writer.start()

    def save(self, description: Mapping[str, Any]) -> None:
        """Write the priorities and a new manifest, and mend any damaged segment."""
        save_replay(self.segments, self._handles, {**description, "journal": True})
        replace_file(self.folder.path / SPARE_MANIFEST, read_bytes(self.folder.path / MANIFEST))
        self.folder.upload()

    def close(self) -> None:
        self._closed = True
        self._exit.close()

    def _open_saved(self) -> SavedReplay | None:
        """If the manifest is torn or missing, its spare copy takes its place."""
        manifest = self.folder.path / MANIFEST
        spare = self.folder.path / SPARE_MANIFEST
        try:
            return SavedReplay(self.folder.path)
        except CorruptError as error:
            if not exists(spare):
                if exists(manifest):
                    raise
                return None
            read_manifest(spare, FORMAT, VERSION)
            kept = f" It is kept as {move_aside(manifest, self.folder.aside)}." if exists(manifest) else ""
            log.warning("%s%s Its spare copy is used.", error, kept)
        replace_file(manifest, read_bytes(spare))
        return SavedReplay(self.folder.path)

    def _keep_doubtful_files(self) -> None:
        """Set aside what the first save would delete: damaged files, and those that the manifest does not lead to."""
        kept = self.segments.move_strays_aside(SavedReplay(self.folder.path).stores if self.saved else [])
        kept += self.segments.copy_aside(self.saved.damaged if self.saved else [])
        if kept:
            log.warning("Files of the journal that cannot be used are kept in %s: %d.", self.segments.aside, len(kept))

    def _watched(self, shard: int) -> ActorHandle[Shard] | None:
        def wanted() -> bool:  # once the user has shut Ray down, a call would start it again
            return not self._closed and session() is not None

        return WatchedHandle(self._handles[shard], wanted) if wanted() else None
