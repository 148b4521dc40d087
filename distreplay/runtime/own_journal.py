"""The journal of a `ShardedReplay` in the user's own loop. Its folder is a saved buffer that stays up to date."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from distreplay.checkpoint.mirrored import run_folder
from distreplay.errors import InputError
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.io.saving import DATA_FOLDERS, MANIFEST, save_replay
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.journal.writer import Journal
from distreplay.replay.storage.shard import Shard
from distreplay.rpc import ActorHandle
from distreplay.runtime.ray.joining import session
from distreplay.runtime.watched import WatchedHandle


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
            self.saved = SavedReplay(self.folder.path) if (self.folder.path / MANIFEST).exists() else None
            if self.saved and self.saved.data != self.segments.path.resolve():
                raise InputError(f"{self.folder.name} is a run's checkpoint. Choose another folder for the journal.")
            if not self.saved and any(self.segments.path.glob("rows-*")):  # the first save would delete them
                raise InputError(
                    f"{self.folder.name} holds steps in {DATA_FOLDERS[0]}, but no {MANIFEST}, so it is a run's "
                    "checkpoints or a damaged save. Choose another folder for the journal."
                )
            if self.saved:
                self.saved.recover(follow=self.saved.has_journal)
            self._exit = stack.pop_all()

    def start(self, handles: Sequence[ActorHandle[Shard]], description: Mapping[str, Any]) -> None:
        self._handles = handles
        self.save(description)
        for handle in handles:
            handle.call(Shard.acknowledge, 0).result()
        self.writer = Journal(self.segments, len(handles), self._watched)
        self._exit.callback(self.writer.close)
        self.writer.start()

    def save(self, description: Mapping[str, Any]) -> None:
        """Write the priorities and a new manifest, and mend any damaged segment."""
        save_replay(self.segments, self._handles, {**description, "journal": True})
        self.folder.upload()

    def close(self) -> None:
        self._closed = True
        self._exit.close()

    def _watched(self, shard: int) -> ActorHandle[Shard] | None:
        def wanted() -> bool:  # once the user has shut Ray down, a call would start it again
            return not self._closed and session() is not None

        return WatchedHandle(self._handles[shard], wanted) if wanted() else None
