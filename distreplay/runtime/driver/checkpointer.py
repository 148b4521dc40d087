"""Saves a run's checkpoints while it trains, with whatever answers, and runs its journal between them."""

import logging
import time
from concurrent.futures import Future
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.errors import ActorLost, CorruptError, Unreadable
from distreplay.loops.messages import LearnerState
from distreplay.replay.journal.folder import names_of
from distreplay.replay.journal.writer import FLUSH_SECONDS, Journal
from distreplay.replay.storage.shard import Shard
from distreplay.rpc import ActorHandle, LocalHandle
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.driver.actor_pool import ActorPool, Call, ManagedActor
from distreplay.runtime.driver.actor_state import ActorState
from distreplay.runtime.driver.counters import STEP_COUNTS, Counters
from distreplay.runtime.driver.disk_thread import DiskThread
from distreplay.runtime.driver.learner_copies import LearnerCopies
from distreplay.runtime.driver.restore import Restorer
from distreplay.runtime.resuming.record import record_of
from distreplay.runtime.roles import LearnerRole
from distreplay.runtime.watched import WatchedHandle

PATIENCE_SECONDS = 14.0  # that a save waits for a silent shard or learner, if it may go without them
LATE_SECONDS = 2.0  # that it waits once a signal is that old
RETRY_SECONDS = 1.0  # after a shard was lost during a save
REOPEN_SECONDS = 3.0  # between tries of the checkpoint that the journal starts from
STALL_SECONDS = 10.0  # that steps may wait for the store before no more are taken
MANY_WORKERS = 8  # more get leases of over a second, so the journal flushes twice as often to lose no more than 3 s
FAILED_SAVE = OSError, Unreadable, CorruptError  # the store's doing, so a later save may succeed

log = logging.getLogger(__name__)


class SaveState(Enum):
    IDLE = auto()
    WANTED = auto()
    ASKING_LEARNER = auto()
    WRITING = auto()


class Checkpointer:
    """A shard or learner that is being replaced is saved as it will come back, and so is one that has long been silent.

    The run's last save waits for a silent one until it answers or is replaced, unless the run is `hurried`. The save
    that a run needs before it starts has all the shards, as no earlier checkpoint can stand in for one.

    The journal starts once a checkpoint names the shards' logs. If the run starts from none that does, one is made.

    Between these full checkpoints, each copy of the learner's state is written as a recent one.
    """

    def __init__(
        self,
        setup: Setup,
        pool: ActorPool,
        counters: Counters,
        folder: RunFolder,
        checkpoints: Checkpoints,
        last: Checkpoint | None,
        save_at_once: bool = False,
    ) -> None:
        self._setup, self._pool, self._counters = setup, pool, counters
        self._folder, self._checkpoints = folder, checkpoints
        self.disk = DiskThread((lambda: pool.wake.put(None)) if pool.backend.remote else None)
        self.restorer = Restorer(setup, checkpoints.segments, last, counters)
        pool.supervisor.recoverable = self.restorer.covers_shards
        self.copies = LearnerCopies(pool.learner, last.learner() if last else None)
        self._saved_updates = self.learner.updates if self.learner else 0  # of the copy that was last written
        self._writing_recent = False
        self._recent_failed = False
        self._save_at_once = save_at_once
        self._newest_full = checkpoints.newest_full() if last else None
        self._record = record_of(setup, last)
        self.state = SaveState.IDLE
        self.ending = False  # whether the run is making its last save
        self.hurried: float | None = None  # since when a signal or the time limit has been waiting for that
        self.error: Exception | None = None  # of the latest save
        self.seconds: float | None = None  # that the latest good one took
        self._question: Call | None = None
        self._ended, self._not_before = time.monotonic(), 0.0
        self._logs_named, self._closed = self.restorer.continues_logs, False
        self._losses_made_good = 0  # of the run's folder, by a save in a new one
        self.journal: Journal | None = None
        if self.restorer.journals:
            seconds = FLUSH_SECONDS / 2 if len(pool.workers) > MANY_WORKERS else FLUSH_SECONDS
            self.journal = Journal(checkpoints.segments, len(pool.shards), self.serving, counters.notes, seconds)
            checkpoints.segments.pin_only(names_of(checkpoints.entries()))

    @property
    def learner(self) -> LearnerState | None:
        """What a new learner starts from."""
        return self.copies.newest

    @property
    def due(self) -> bool:
        waited = time.monotonic() - self._ended
        if self._needs_full:
            return not self.error or waited >= REOPEN_SECONDS
        return waited >= self._setup.config.checkpoint.every_seconds

    @property
    def _needs_full(self) -> bool:
        """Whether the folder lacks a full checkpoint for the journal and the recent ones to build on."""
        lost_folder = self._losses_made_good < self._folder.losses
        return (self.journal is not None and not self._logs_named) or lost_folder or self._save_at_once

    def stall(self, now: float) -> str | None:
        """Why no more steps are to be taken, if the journal cannot keep those that there are."""
        if not self.journal:
            return None
        if not self.journal.started:
            return str(self.error) if self.error else None
        if (lag := self.journal.lag(now)) > STALL_SECONDS:
            return str(self.journal.error or f"a write has taken {lag:.0f} s")
        return None

    @property
    def abandons_loads(self) -> bool:
        """Whether the last save is in a hurry, and must not queue behind the reloading of a shard."""
        return self.ending and self.hurried is not None

    def request(self) -> None:
        if self.state is SaveState.IDLE:
            self.state = SaveState.WANTED

    def watch_folder(self) -> None:
        """Notice a folder that was moved or removed, and keep hold of the files that a new one would need."""
        self._folder.hold_files()
        if self.state is SaveState.IDLE and self._newest_full and not self._checkpoints.holds(self._newest_full):
            self._save_at_once = True

    def step(self, now: float) -> None:
        learner = self._pool.learner
        if self.journal and self._logs_named and self._pool.supervisor.started:
            self.journal.start()
        if not self._pool.supervisor.recoverable and not all(shard.running for shard in self._pool.shards):
            return
        if self.state is SaveState.WANTED and self.learner and now >= self._not_before:
            self.state = SaveState.ASKING_LEARNER
            asks = self._answers(learner) and not self._opening
            self._question = learner.send(self.copies.hold, LearnerRole.state) if asks else None
        if self.state is SaveState.ASKING_LEARNER and not (self._question in learner.calls and self._answers(learner)):
            self._write()
        if self._pool.supervisor.started and not self.ending:
            self.copies.ask_if_due(now, self._counters.updates)
            unsaved = self.learner is not None and self.learner.updates > self._saved_updates
            if unsaved and self.state is SaveState.IDLE and not (self._writing_recent or self._needs_full):
                self._write_recent()

    def watched(self, shard: ManagedActor[Shard]) -> ActorHandle[Shard]:
        """The shard's handle for the disk thread, which gives a call up once there is no point in waiting."""
        handle, loading = shard.handle, not shard.running

        def wanted() -> bool:
            if shard.handle is not handle or self._closed:
                return False
            return shard.callable and not self.abandons_loads if loading else self._answers(shard)

        return WatchedHandle(handle, wanted)

    def close(self) -> None:
        self._closed = True
        if self.journal:
            self.journal.close()

    @property
    def _opening(self) -> bool:
        """Whether the next save is only for the journal to start from, as the run has no checkpoint at all."""
        started = self._pool.supervisor.recoverable and not self.ending
        return self.journal is not None and started and self.restorer.last is None and not self._folder.losses

    def serving(self, index: int) -> ActorHandle[Shard] | None:
        """A shard's handle for another thread, or None unless the shard is loaded and answers."""
        shard = self._pool.shards[index]
        handle = shard.handle

        def wanted() -> bool:
            return self._answers(shard) and shard.handle is handle and not self._closed

        return WatchedHandle(handle, wanted) if wanted() else None

    def _answers(self, actor: ManagedActor) -> bool:
        """Whether a save is to wait for the actor."""
        now = time.monotonic()
        if not actor.running or not self._pool.supervisor.recoverable:
            return actor.running
        if self.hurried is not None:
            return actor.silence(now) < (LATE_SECONDS if now - self.hurried > PATIENCE_SECONDS else PATIENCE_SECONDS)
        return self.ending or actor.state is ActorState.READY or actor.silence(now) < PATIENCE_SECONDS

    def _write(self) -> None:
        counters = self._counters
        learner = self.learner
        assert learner
        self.state = SaveState.WRITING
        start = time.monotonic()
        opening = self._opening
        handles = [self.watched(shard) if self._answers(shard) else None for shard in self._pool.shards]
        finished = counters.finished and learner.updates == counters.updates
        fixed = self._counts_of(learner) | {"finished": finished}
        for actor in list[ManagedActor]([self._pool.learner, *self._pool.shards]):
            if actor.running and not self._answers(actor):
                log.warning(
                    "%s does not answer, so the checkpoint holds it as it was last saved.", actor.name.capitalize()
                )

        def save() -> None:
            losses = self._folder.losses
            self._save(learner, handles, fixed, opening=opening)
            self._newest_full = self._checkpoints.newest_full()
            self._folder.upload()
            self._losses_made_good = losses

        def written(job: Future[None]) -> None:
            self.state, self._ended = SaveState.IDLE, time.monotonic()
            if isinstance(error := job.exception(), ActorLost):
                self.state, self._not_before = SaveState.WANTED, self._ended + RETRY_SECONDS
                return
            self.error = error if isinstance(error, Exception) else None
            if isinstance(error, FAILED_SAVE):
                counters.failed_saves += 1
                log.error("A checkpoint was NOT saved: %s. The earlier ones are whole.", error)
                return
            job.result()
            self.seconds = self._ended - start
            self._pool.supervisor.recoverable = True
            self._logs_named = True
            self._save_at_once = False
            self._saved_updates = learner.updates

        self.disk.run(save, written)

    def _write_recent(self) -> None:
        """Save the learner's newest copy, with the shards as their logs have them."""
        learner = self.learner
        assert learner
        self._writing_recent = True
        self._saved_updates = learner.updates
        fixed = self._counts_of(learner) | {"finished": False}
        if not self.journal and not self._setup.config.offline:  # later steps are in no log, and would be taken again
            last = self.restorer.last
            saved = Counters(**last.manifest["ledger"]) if last else Counters(preloaded=0)
            fixed |= {name: getattr(saved, name) for name in (*STEP_COUNTS, "last_score", "evaluations")}

        def save() -> float:
            start = time.thread_time()
            self._save(learner, [None] * len(self._pool.shards), fixed, recent=True)
            self._folder.upload_soon()
            return time.thread_time() - start

        def written(job: Future[float]) -> None:
            self._writing_recent = False
            if isinstance(error := job.exception(), FAILED_SAVE):
                if not self._recent_failed:
                    log.error("The learner's state was NOT saved: %s. The run keeps trying.", error)
                self._recent_failed = True
                return
            self._recent_failed = False
            self.copies.written(job.result())

        self.disk.run(save, written, calls_actors=False)

    def _counts_of(self, learner: LearnerState) -> dict[str, Any]:
        """The counters that go with the learner's state. The others are read later, so that they cover the steps."""
        counters = self._counters
        return {"updates": learner.updates, "last_score": counters.last_score, "evaluations": counters.evaluations}

    def _save(
        self,
        learner: LearnerState,
        handles: list[ActorHandle[Shard] | None],
        fixed: dict[str, Any],
        opening: bool = False,
        recent: bool = False,
    ) -> None:
        """Write a checkpoint, on the disk thread. Its ledger has the `fixed` counters."""
        setup = self._setup
        config = setup.config
        counters = self._counters

        def content() -> dict[str, Any]:
            counts = {**vars(counters), **fixed, "restarts": dict(counters.restarts)}
            last = self.restorer.last
            demos = {"kept": config.demos.share > 0} if config.demos else last and last.manifest["demos"]
            return {"ledger": counts, "identity": self._record, "demos": demos}

        about = {**setup.about_agent, "env_steps": counters.env_steps}
        shards = [handle or self._absent(shard) for shard, handle in enumerate(handles)]
        keep = config.checkpoint.keep
        while True:
            place = self._folder.path
            try:
                self.restorer.last = self._checkpoints.save(
                    learner, about, content, setup.replay, shards, keep, counters.notes, opening, recent
                )
            except FAILED_SAVE:
                if self._folder.path == place:
                    raise
            if self._folder.path == place or recent:  # or else the folder went from under the save
                return

    def _absent(self, shard: int) -> ActorHandle[Shard] | None:
        """What to save in place of a shard: None for its log, or if it has none yet an empty shard."""
        if self._checkpoints.segments.log(shard).entry:
            return None
        return LocalHandle(Shard(replace(self.restorer.shard_plan(shard, replaced=True), capacity=None)))
