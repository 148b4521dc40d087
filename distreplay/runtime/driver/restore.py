"""What shards start from: their plans, the last checkpoint with the journal since, and the demonstrations."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from distreplay.checkpoint.store import Checkpoint
from distreplay.checks.preflight import Setup
from distreplay.core.rpc import ActorHandle
from distreplay.envs.build import EnvFunction, SpareEnv
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.io.loading import load_shard, steps_added
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.journal.recovery import recover
from distreplay.replay.plan import new_incarnation
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.shard import Shard, ShardPlan
from distreplay.runtime.demos import add_demos, lacks_demos
from distreplay.runtime.driver.counters import Counters

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    added: int  # steps that the shards have ever been given, and that were not lost
    preloaded: int = 0  # of those, the steps that no worker took
    damaged: int = 0  # steps that this load lost to damaged segments


class Restorer:
    """Plans and fills shards. `last` is the newest checkpoint."""

    def __init__(self, setup: Setup, segments: SegmentFolder, last: Checkpoint | None, counters: Counters) -> None:
        self._setup, self._segments, self.last = setup, segments, last
        self.journals = setup.config.replay.journal and not setup.config.offline
        self._preloaded, life = counters.preloaded or 0, counters.lives  # which seeds this start apart from others
        self._incarnations = {entry["incarnation"] for entry in last.replay.stores} if last else set()
        self._plans = setup.replay.shard_plans(setup.seed("shard", life), self._incarnations if last else None)
        self._incarnations.add(self._plans[0].incarnation)

    @property
    def covers_shards(self) -> bool:
        """Whether a lost shard can come back from `last`, or from nothing. If not, the run saves before it starts."""
        plan, last = self._setup.replay, self.last
        if lacks_demos(self._setup.config, last):
            return False
        return not last or (len(last.replay.stores) == plan.stores and last.replay.keeps_segments(plan))

    @property
    def continues_logs(self) -> bool:
        """Whether the shards go on writing the logs that `last` names. Format 1 has none.

        With another capacity they do not, as the logs could come to hold more than the manifest allows for.
        """
        last = self.last
        if not last or last.diverged or last.replay.capacity != self._setup.replay.capacity:
            return False
        return self.covers_shards and bool(last.replay.stores[0]["log"])

    def shard_plan(self, shard: int, replaced: bool) -> ShardPlan:
        plan = self._plans[shard]
        if replaced:
            plan = replace(plan, incarnation=new_incarnation(self._incarnations))
            self._incarnations.add(plan.incarnation)
        if plan.hindsight and plan.hindsight.shares.env:  # each shard draws goals of its own
            goals = EnvFunction(SpareEnv(self._setup.factory, plan.seed % 2**32), "sample_goals")
            plan = replace(plan, hindsight=replace(plan.hindsight, sample_goals=goals))
        return plan

    def load_all(self, shards: Sequence[ActorHandle[Shard]]) -> Loaded:
        """Fill the shards at the start, from the checkpoint and with any demonstrations that it lacks."""
        plan, demos, preloaded = self._setup.replay, self._setup.config.demos, self._preloaded
        entries = self.last.replay.restore(shards, plan) if self.last else {}
        for shard in range(plan.stores):
            self._segments.adopt(shard, entries.get(shard), self.continues_logs)
        added = _added(shards) if self.last else 0
        if demos and lacks_demos(self._setup.config, self.last):
            replay = ReplayBuffer.attach(plan, ShardRouter(shards, plan.shards), self._setup.seed("shard"))
            add_demos(demos, replay, self._setup)
            saved, added = added, _added(shards)
            preloaded += added - saved
        for handle in shards:
            self._await_journal(handle)
        return Loaded(added, preloaded)

    def reload(self, shard: int, handle: ActorHandle[Shard]) -> Loaded:
        """Fill a replacement from its log."""
        shard_log, loaded = self._segments.log(shard), Loaded(0)
        with shard_log.lock:
            if saved := shard_log.entry:
                found = recover(self._segments.path, saved, follow=False)
                for message in found.damage:
                    log.warning("%s", message)
                with contextlib.suppress(OSError):  # a full disk must not keep the shard away
                    self._segments.copy_aside(found.damaged)
                entry = shard_log.entry = load_shard(
                    self._segments.path, found.entry, handle, self._setup.replay.layout
                )
                loaded = Loaded(steps_added(entry), damaged=saved["size"] - entry["size"])
        self._await_journal(handle)
        return loaded

    def _await_journal(self, shard: ActorHandle[Shard]) -> None:
        """From now on the shard acknowledges only what the journal has written."""
        if self.journals:
            shard.call(Shard.acknowledge, 0).result()


def _added(shards: Sequence[ActorHandle[Shard]]) -> int:
    return sum(steps_added(reply.result()) for reply in [shard.call(Shard.snapshot) for shard in shards])
