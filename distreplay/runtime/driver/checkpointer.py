"""The run's disk work: saving checkpoints, and filling shards. On Ray it has a thread, so training goes on."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.envs.build import EnvFunction
from distreplay.errors import CorruptError, InputError
from distreplay.loops.messages import LearnerState
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.plan import new_incarnation
from distreplay.replay.storage.shard import Shard, ShardPlan
from distreplay.rpc import ActorHandle, LocalHandle
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.demos import add_demos, lacks_demos
from distreplay.runtime.driver.counters import Counters

log = logging.getLogger(__name__)


class Checkpointer:
    """Jobs run one at a time, so no save removes a chunk that a restore is reading."""

    def __init__(
        self,
        setup: Setup,
        checkpoints: Checkpoints,
        upload: Callable[[], None],
        last: Checkpoint | None,
        life: int,
        wake: Callable[[], None] | None,
    ) -> None:
        self._setup, self._checkpoints, self._upload, self._wake = setup, checkpoints, upload, wake
        self._thread = ThreadPoolExecutor(1, "keeper") if wake else None
        self.last = last
        self.saved_at = time.monotonic()
        plan = setup.replay
        self._incarnations = {entry["incarnation"] for entry in last.replay.stores} if last else set()
        self._plans = plan.shard_plans(setup.seed("shard", life), self._incarnations if last else None)
        self._incarnations.add(self._plans[0].incarnation)
        # Whether a lost shard can come back from `last`, or from nothing. If not, the run saves before it starts.
        if last:
            same = len(last.replay.stores) == plan.stores and not lacks_demos(setup.config, last)
            self.covers_shards = same and last.replay.keeps_shards(plan.capacity, plan.shards)
        else:
            self.covers_shards = setup.config.demos is None

    def shard_plan(self, shard: int, restarted: bool) -> ShardPlan:
        plan = self._plans[shard]
        if restarted:
            plan = replace(plan, incarnation=new_incarnation(self._incarnations))
            self._incarnations.add(plan.incarnation)
        if plan.hindsight and plan.hindsight.shares.env:  # each shard draws goals of its own
            goals = EnvFunction(self._setup.factory, "sample_goals", plan.seed % 2**32)
            plan = replace(plan, hindsight=replace(plan.hindsight, sample_goals=goals))
        return plan

    def fill_all(self, handles: list[ActorHandle]) -> Future:
        """At the start: from the checkpoint, and with any demonstrations that it lacks."""

        def job() -> None:
            plan, demos = self._setup.replay, self._setup.config.demos
            if self.last:
                self._checkpoints.pool.known = self.last.replay.restore(handles, plan.spec, plan.capacity, plan.shards)
            if demos and lacks_demos(self._setup.config, self.last):
                replay = ReplayBuffer.attach(plan, ShardClient(handles, plan.shards), self._setup.seed("shard"))
                add_demos(demos, replay)

        return self._submit(job)

    def fill_one(self, shard: int, handle: ActorHandle) -> Future:
        """A replacement, from the last checkpoint. The result is how many steps it has ever been sent."""

        def job() -> int:
            self._checkpoints.pool.known[shard] = []
            if self.last is None:
                return 0
            saved = self.last.replay
            try:
                saved.verify(slice(shard, shard + 1))
            except CorruptError as error:
                if shard >= saved.shards or self._setup.config.offline:
                    raise
                log.warning("Shard %d starts empty. %s", shard, error)
                return 0
            self._checkpoints.pool.known[shard] = saved.restore_one(shard, handle, self._setup.replay.spec)
            return self.saved_steps(shard)

        return self._submit(job)

    def saved_steps(self, shard: int) -> int:
        entry = self.last and self.last.replay.stores[shard]
        return entry["size"] + entry["evicted"] if entry else 0

    def learner_state(self) -> Future:
        """For a new learner: its last saved state, or None."""

        def job() -> LearnerState | None:
            try:
                return self.last.learner() if self.last else None
            except CorruptError:
                if (older := self._checkpoints.newest(with_replay=False)) is None:
                    raise InputError("The learner has no checkpoint left to come back from.") from None
                return older.learner()

        return self._submit(job)

    def save(self, learner: LearnerState, counters: Counters, handles: list[ActorHandle | None]) -> Future:
        """A shard that is away is saved as it would come back."""
        setup, config = self._setup, self._setup.config
        of_learner = {name: getattr(counters, name) for name in ("finished", "last_score", "evaluations")}

        def content() -> dict[str, Any]:
            # Copied in one step, as the driver's thread goes on counting.
            counts = {**vars(counters), **of_learner, "restarts": dict(counters.restarts), "updates": learner.updates}
            demos = {"kept": config.demos.share > 0} if config.demos else self.last and self.last.manifest["demos"]
            return {"ledger": counts, "identity": setup.identity(), "demos": demos}

        def job() -> None:
            about = {**setup.about_agent, "env_steps": counters.env_steps}
            shards = [handle or self._absent(shard) for shard, handle in enumerate(handles)]
            try:
                self.last = self._checkpoints.save(
                    learner, about, content, setup.replay, shards, config.checkpoint.keep
                )
                self._upload()
            finally:
                self.saved_at = time.monotonic()
            self.covers_shards = True

        return self._submit(job)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)

    def _absent(self, shard: int) -> ActorHandle | dict[str, Any]:
        if self.last:
            return self.last.replay.stores[shard]
        return LocalHandle(Shard(replace(self.shard_plan(shard, restarted=True), capacity=None)))

    def _submit(self, job: Callable[[], Any]) -> Future:
        if self._thread and (wake := self._wake):
            future = self._thread.submit(job)
            future.add_done_callback(lambda _: wake())
            return future
        future = Future()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        return future
