"""Saves a run's checkpoints while it trains, with whatever answers, and runs its journal between them."""

import logging
import time
from concurrent.futures import Future
from enum import Enum, auto

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.checks.preflight import Setup
from distreplay.core.errors import ActorLost
from distreplay.core.rpc import ActorHandle
from distreplay.learning.messages import LearnerState
from distreplay.replay.journal.folder import names_of
from distreplay.replay.journal.segment import Entry
from distreplay.replay.journal.writer import FLUSH_SECONDS, Journal
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.driver.actor_pool import ActorPool, Call, ManagedActor
from distreplay.runtime.driver.actor_state import ActorState
from distreplay.runtime.driver.checkpoint_writer import FAILED_SAVE, CheckpointWriter
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.disk_thread import DiskThread
from distreplay.runtime.driver.learner_copies import LearnerCopies
from distreplay.runtime.driver.restore import Restorer
from distreplay.runtime.roles import LearnerRole
from distreplay.runtime.watched import ReadAhead, WatchedHandle

PATIENCE_SECONDS = 14.0  # that a save waits for a silent shard or learner, if it may go without them
LATE_SECONDS = 2.0  # that it waits once a signal is that old
RETRY_SECONDS = 1.0  # after a shard was lost during a save
REOPEN_SECONDS = 3.0  # between tries of the checkpoint that the journal starts from
STALL_SECONDS = 10.0  # that steps may wait for the store before no more are taken
MANY_WORKERS = 8  # more get leases of over a second, so the journal flushes twice as often to lose no more than 3 s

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
        self._folder = folder
        self._checkpoints = checkpoints
        self.disk = DiskThread((lambda: pool.wake.put(None)) if pool.backend.remote else None)
        self.restorer = Restorer(setup, checkpoints.segments, last, counters)
        pool.supervisor.recoverable = self.restorer.covers_shards
        self.copies = LearnerCopies(pool.learner, last.learner() if last else None)
        self._saved_updates = self.learner.updates if self.learner else 0  # of the copy that was last written
        self._writing_recent = False
        self._recent_failed = False
        self._save_at_once = save_at_once
        self._writer = CheckpointWriter(setup, counters, folder, checkpoints, self.restorer)
        self.state = SaveState.IDLE
        self.ending = False  # whether the run is making its last save
        self.hurried: float | None = None  # since when a signal or the time limit has been waiting for that
        self.error: Exception | None = None  # of the latest save
        self.seconds: float | None = None  # that the latest good one took
        self._question: Call | None = None
        self._ended, self._not_before = time.monotonic(), 0.0
        self._logs_named, self._closed = self.restorer.continues_logs, False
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
        return (self.journal is not None and not self._logs_named) or self._save_at_once

    @property
    def stores(self) -> list[Entry]:
        """Each shard as the folder has it now, which after a failure is later than the last checkpoint."""
        entries = [self._checkpoints.segments.log(shard).entry for shard in range(len(self._pool.shards))]
        if self.restorer.last and not all(entries):
            return self.restorer.last.replay.stores
        return [entry for entry in entries if entry]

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
        self._notice_lost_checkpoint()

    def _notice_lost_checkpoint(self) -> None:
        if self.state is SaveState.IDLE and self._writer.lost_last_full:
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
            self._question = learner.send(self.copies.hold, LearnerRole.state, False) if asks else None
        if self.state is SaveState.ASKING_LEARNER and not (self._question in learner.calls and self._answers(learner)):
            self._write()
        if self._pool.supervisor.started and not self.ending:
            self.copies.ask_if_due(now, self._counters.updates)
            unsaved = self.learner is not None and self.learner.updates > self._saved_updates
            if unsaved and self.state is SaveState.IDLE and not (self._writing_recent or self._needs_full):
                self._notice_lost_checkpoint()  # as a recent one would then list segments that are gone
                if not self._needs_full:
                    self._write_recent()

    def watched(self, shard: ManagedActor[Shard]) -> ActorHandle[Shard]:
        """The shard's handle for the disk thread, which gives a call up once there is no point in waiting."""
        handle, loading = shard.handle, not shard.running

        def wanted() -> bool:
            if shard.handle is not handle or self._closed:
                return False
            return shard.callable and not self.abandons_loads if loading else self._answers(shard)

        return WatchedHandle(self._for_saves(shard, handle), wanted)

    def close(self) -> None:
        self._closed = True
        if self.journal:
            self.journal.close()

    @property
    def _opening(self) -> bool:
        """Whether the next save is only for the journal to start from, as the run has no checkpoint at all."""
        started = self._pool.supervisor.recoverable and not self.ending
        return self.journal is not None and started and self.restorer.last is None

    def serving(self, index: int) -> ActorHandle[Shard] | None:
        """A shard's handle for another thread, or None unless the shard is loaded and answers."""
        shard = self._pool.shards[index]
        handle = shard.handle

        def wanted() -> bool:
            return self._answers(shard) and shard.handle is handle and not self._closed

        return WatchedHandle(self._for_saves(shard, handle), wanted) if wanted() else None

    @staticmethod
    def _for_saves(shard: ManagedActor[Shard], handle: ActorHandle[Shard]) -> ActorHandle[Shard]:
        return ReadAhead(handle) if shard.is_guest and handle.remote else handle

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
        for actor in list[ManagedActor]([self._pool.learner, *self._pool.shards]):
            if actor.running and not self._answers(actor):
                log.warning(
                    "%s does not answer, so the checkpoint holds it as it was last saved.", actor.name.capitalize()
                )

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

        self.disk.run(self._writer.full(learner, handles, opening), written)

    def _write_recent(self) -> None:
        """Save the learner's newest copy, with the shards as their logs have them."""
        assert self.learner
        self._writing_recent = True
        self._saved_updates = self.learner.updates
        self.disk.run(self._writer.recent(self.learner), self._recent_written, calls_actors=False)

    def _recent_written(self, job: Future[float]) -> None:
        self._writing_recent = False
        if isinstance(error := job.exception(), FAILED_SAVE):
            if not self._recent_failed:
                log.error("The learner's state was NOT saved: %s. The run keeps trying.", error)
            self._recent_failed = True
            return
        self._recent_failed = False
        self.copies.written(job.result())
