"""Saves a run's checkpoints while it trains, with whatever answers."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Concatenate

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.errors import ActorLost
from distreplay.loops.messages import LearnerState
from distreplay.replay.storage.shard import Shard
from distreplay.rpc import ActorHandle, LocalHandle, P, Reply, T
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.driver.actor_pool import ActorPool, Call, ManagedActor
from distreplay.runtime.driver.actor_state import ActorState
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.disk_thread import DiskThread
from distreplay.runtime.driver.restore import Restorer
from distreplay.runtime.roles import LearnerRole

PATIENCE_SECONDS = 14.0  # that a save waits for a silent shard or learner, if it may go without them
LATE_SECONDS = 2.0  # that it waits once a signal is that old
RETRY_SECONDS = 1.0  # after a shard was lost during a save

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
    """

    def __init__(
        self,
        setup: Setup,
        pool: ActorPool,
        counters: Counters,
        folder: RunFolder,
        checkpoints: Checkpoints,
        last: Checkpoint | None,
    ) -> None:
        self._setup, self._pool, self._counters = setup, pool, counters
        self._folder, self._checkpoints = folder, checkpoints
        self.disk = DiskThread((lambda: pool.wake.put(None)) if pool.backend.remote else None)
        self.restorer = Restorer(setup, checkpoints, last, counters.lives)
        pool.supervisor.recoverable = self.restorer.covers_shards
        self.learner: LearnerState | None = last.learner() if last else None  # what a new learner starts from
        self.state = SaveState.IDLE
        self.ending = False  # whether the run is making its last save
        self.hurried: float | None = None  # since when a signal or the time limit has been waiting for that
        self.error: Exception | None = None  # of the latest save
        self.seconds: float | None = None  # that the latest good one took
        self._question: Call | None = None
        self._ended, self._not_before = time.monotonic(), 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() - self._ended >= self._setup.config.checkpoint.every_seconds

    @property
    def abandons_loads(self) -> bool:
        """Whether the last save is in a hurry, and must not queue behind the reloading of a shard."""
        return self.ending and self.hurried is not None

    def request(self) -> None:
        if self.state is SaveState.IDLE:
            self.state = SaveState.WANTED

    def hold(self, learner: LearnerState) -> None:
        """Keep a copy, as arrays that came through Ray would occupy its object store."""
        self.learner = replace(learner, arrays={name: array.copy() for name, array in learner.arrays.items()})

    def step(self, now: float) -> None:
        learner = self._pool.learner
        if not self._pool.supervisor.recoverable and not all(shard.running for shard in self._pool.shards):
            return
        if self.state is SaveState.WANTED and self.learner and now >= self._not_before:
            self.state = SaveState.ASKING_LEARNER
            self._question = learner.send(self.hold, LearnerRole.state) if self._answers(learner) else None
        if self.state is SaveState.ASKING_LEARNER and not (self._question in learner.calls and self._answers(learner)):
            self._write()

    def watched(self, shard: ManagedActor[Shard]) -> ActorHandle[Shard]:
        """The shard's handle for the disk thread, which gives a call up once there is no point in waiting."""
        handle, loading = shard.handle, not shard.running

        def wanted() -> bool:
            if shard.handle is not handle:
                return False
            return shard.callable and not self.abandons_loads if loading else self._answers(shard)

        return _Watched(handle, wanted)

    def _answers(self, actor: ManagedActor) -> bool:
        """Whether a save is to wait for the actor."""
        now = time.monotonic()
        if not actor.running or not self._pool.supervisor.recoverable:
            return actor.running
        if self.hurried is not None:
            return actor.silence(now) < (LATE_SECONDS if now - self.hurried > PATIENCE_SECONDS else PATIENCE_SECONDS)
        return self.ending or actor.state is ActorState.READY or actor.silence(now) < PATIENCE_SECONDS

    def _write(self) -> None:
        setup, config, counters, learner = self._setup, self._setup.config, self._counters, self.learner
        assert learner
        self.state, start = SaveState.WRITING, time.monotonic()
        handles = [self.watched(shard) if self._answers(shard) else None for shard in self._pool.shards]
        added = {i: stats["added"] for i, stats in enumerate(self._pool.stats) if stats and not handles[i]}
        # These go with the learner's state. The other counters are read last, so that they cover the shards' steps.
        early = {"updates": learner.updates, "last_score": counters.last_score, "evaluations": counters.evaluations}
        early["finished"] = counters.finished and learner.updates == counters.updates
        for actor in list[ManagedActor]([self._pool.learner, *self._pool.shards]):
            if actor.running and not self._answers(actor):
                log.warning(
                    "%s does not answer, so the checkpoint holds it as it was last saved.", actor.name.capitalize()
                )

        def content() -> dict[str, Any]:
            counts = {**vars(counters), **early, "restarts": dict(counters.restarts)}
            counts["lost_steps"] += sum(max(steps - self.restorer.saved_steps(i), 0) for i, steps in added.items())
            last = self.restorer.last
            demos = {"kept": config.demos.share > 0} if config.demos else last and last.manifest["demos"]
            return {"ledger": counts, "identity": setup.identity(), "demos": demos}

        def save() -> None:
            about = {**setup.about_agent, "env_steps": counters.env_steps}
            shards = [handle or self._absent(shard) for shard, handle in enumerate(handles)]
            keep = config.checkpoint.keep
            self.restorer.last = self._checkpoints.save(learner, about, content, setup.replay, shards, keep)
            self._folder.upload()

        def written(job: Future[None]) -> None:
            self.state, self._ended = SaveState.IDLE, time.monotonic()
            if isinstance(error := job.exception(), ActorLost):
                self.state, self._not_before = SaveState.WANTED, self._ended + RETRY_SECONDS
                return
            self.error = error if isinstance(error, Exception) else None
            if isinstance(error, OSError):
                counters.failed_saves += 1
                log.error("A checkpoint was NOT saved: %s. The earlier ones are whole.", error)
                return
            job.result()
            self.seconds, self._pool.supervisor.recoverable = self._ended - start, True

        self.disk.run(save, written)

    def _absent(self, shard: int) -> ActorHandle[Shard] | dict[str, Any]:
        if last := self.restorer.last:
            return last.replay.stores[shard]
        return LocalHandle(Shard(replace(self.restorer.shard_plan(shard, replaced=True), capacity=None)))


class _Watched:
    """Each call waits for its answer, and raises `ActorLost` once `wanted` returns False."""

    def __init__(self, handle: ActorHandle[Shard], wanted: Callable[[], bool]) -> None:
        self._handle, self._wanted, self.remote = handle, wanted, handle.remote

    def call(self, method: Callable[Concatenate[Shard, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Reply[T]:
        reply = self._handle.call(method, *args, **kwargs)
        while self._wanted():
            if reply.wait(0.2):
                return reply
        raise ActorLost("The shard does not answer.")
