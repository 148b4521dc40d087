"""What goes into a run's checkpoints. The checkpointer says when they are saved."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoints
from distreplay.checks.preflight import Setup
from distreplay.core.errors import CorruptError, Unreadable
from distreplay.core.rpc import ActorHandle, LocalHandle
from distreplay.learning.messages import LearnerState
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.driver.counters import SCORE_COUNTS, STEP_COUNTS, Counters
from distreplay.runtime.driver.restore import Restorer
from distreplay.runtime.resuming.record import record_of

FAILED_SAVE = OSError, Unreadable, CorruptError  # the store's doing, so a later save may succeed


class CheckpointWriter:
    """`full` and `recent` are called in the driver's loop, and return a job for the disk thread."""

    def __init__(
        self, setup: Setup, counters: Counters, folder: RunFolder, checkpoints: Checkpoints, restorer: Restorer
    ) -> None:
        self._setup = setup
        self._counters = counters
        self._folder = folder
        self._checkpoints = checkpoints
        self._restorer = restorer
        self._record = record_of(setup, restorer.last)
        self._newest_full = checkpoints.newest_full() if restorer.last else None

    @property
    def lost_last_full(self) -> bool:
        """Whether the newest full checkpoint has been removed, alone or with the run's folder."""
        return self._newest_full is not None and not self._checkpoints.holds(self._newest_full)

    def full(
        self, learner: LearnerState, shards: Sequence[ActorHandle[Shard] | None], opening: bool
    ) -> Callable[[], None]:
        """A shard that is None is saved as its log has it."""
        finished = self._counters.finished and learner.updates == self._counters.updates
        fixed = self._counts_of(learner) | {"finished": finished}

        def save() -> None:
            self._in_one_place(lambda: self._save(learner, shards, fixed, opening=opening))
            self._newest_full = self._checkpoints.newest_full()
            self._folder.upload()

        return save

    def recent(self, learner: LearnerState) -> Callable[[], float]:
        """The job returns the seconds of CPU that it took."""
        config = self._setup.config
        fixed = self._counts_of(learner) | {"finished": False}
        if not config.replay.journal and not config.offline:  # later steps are in no log, and would be taken again
            last = self._restorer.last
            saved = Counters(**last.manifest["ledger"]) if last else Counters(preloaded=0)
            fixed |= {name: getattr(saved, name) for name in (*STEP_COUNTS, *SCORE_COUNTS)}

        def save() -> float:
            start = time.thread_time()
            self._in_one_place(lambda: self._save(learner, [None] * self._setup.replay.stores, fixed, recent=True))
            self._folder.upload_soon()
            return time.thread_time() - start

        return save

    def _in_one_place(self, save: Callable[[], None]) -> None:
        """Save, and save again if the run's folder was moved or removed meanwhile."""
        while True:
            place = self._folder.path
            try:
                save()
            except FAILED_SAVE:
                if self._folder.path == place:
                    raise
            if self._folder.path == place:
                return

    def _counts_of(self, learner: LearnerState) -> dict[str, Any]:
        """The counters that go with the learner's state. The others are read later, so that they cover the steps."""
        return {"updates": learner.updates} | {name: getattr(self._counters, name) for name in SCORE_COUNTS}

    def _save(
        self,
        learner: LearnerState,
        handles: Sequence[ActorHandle[Shard] | None],
        fixed: dict[str, Any],
        opening: bool = False,
        recent: bool = False,
    ) -> None:
        """Write a checkpoint whose ledger has the `fixed` counters."""
        setup = self._setup
        config = setup.config
        counters = self._counters
        last = self._restorer.last
        demos = last.manifest["demos"] if last else None
        if config.demos:
            demos = {"kept": config.demos.share > 0}

        def content() -> dict[str, Any]:
            ledger = {**vars(counters), **fixed, "restarts": dict(counters.restarts)}
            return {"ledger": ledger, "identity": self._record, "demos": demos}

        about = {**setup.about_agent, "env_steps": counters.env_steps}
        shards = [handle or self._absent(shard) for shard, handle in enumerate(handles)]
        self._restorer.last = self._checkpoints.save(
            learner, about, content, setup.replay, shards, config.checkpoint.keep, counters.notes, opening, recent
        )

    def _absent(self, shard: int) -> ActorHandle[Shard] | None:
        """What to save in place of a shard: None for its log, or if it has none yet an empty shard."""
        if self._checkpoints.segments.log(shard).entry:
            return None
        return LocalHandle(Shard(replace(self._restorer.shard_plan(shard, replaced=True), capacity=None)))
