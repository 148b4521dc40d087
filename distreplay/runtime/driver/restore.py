"""What shards start from: their plans, the last checkpoint, and the demonstrations."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.envs.build import EnvFunction
from distreplay.errors import CorruptError
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.plan import new_incarnation
from distreplay.replay.storage.shard import Shard, ShardPlan
from distreplay.rpc import ActorHandle
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.demos import add_demos, lacks_demos

log = logging.getLogger(__name__)


class Restorer:
    """Plans and fills shards. `last` is the newest checkpoint, and `life` seeds this start apart from earlier ones."""

    def __init__(self, setup: Setup, checkpoints: Checkpoints, last: Checkpoint | None, life: int) -> None:
        self._setup, self._chunks, self.last = setup, checkpoints.pool, last
        self._incarnations = {entry["incarnation"] for entry in last.replay.stores} if last else set()
        self._plans = setup.replay.shard_plans(setup.seed("shard", life), self._incarnations if last else None)
        self._incarnations.add(self._plans[0].incarnation)

    @property
    def covers_shards(self) -> bool:
        """Whether a lost shard can come back from `last`, or from nothing. If not, the run saves before it starts."""
        plan, last = self._setup.replay, self.last
        if lacks_demos(self._setup.config, last):
            return False
        return not last or (
            len(last.replay.stores) == plan.stores and last.replay.keeps_shards(plan.capacity, plan.shards)
        )

    def shard_plan(self, shard: int, replaced: bool) -> ShardPlan:
        plan = self._plans[shard]
        if replaced:
            plan = replace(plan, incarnation=new_incarnation(self._incarnations))
            self._incarnations.add(plan.incarnation)
        if plan.hindsight and plan.hindsight.shares.env:  # each shard draws goals of its own
            goals = EnvFunction(self._setup.factory, "sample_goals", plan.seed % 2**32)
            plan = replace(plan, hindsight=replace(plan.hindsight, sample_goals=goals))
        return plan

    def load_all(self, shards: Sequence[ActorHandle[Shard]]) -> None:
        """Fill the shards at the start, from the checkpoint and with any demonstrations that it lacks."""
        plan, demos = self._setup.replay, self._setup.config.demos
        if self.last:
            self._chunks.known = self.last.replay.restore(shards, plan.spec, plan.capacity, plan.shards)
        if demos and lacks_demos(self._setup.config, self.last):
            add_demos(demos, ReplayBuffer.attach(plan, ShardClient(shards, plan.shards), self._setup.seed("shard")))

    def reload(self, shard: int, handle: ActorHandle[Shard]) -> int:
        """Fill a replacement from the last checkpoint. Returns its count of steps ever added."""
        self._chunks.known[shard] = []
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
        self._chunks.known[shard] = saved.restore_one(shard, handle, self._setup.replay.spec)
        return self.saved_steps(shard)

    def saved_steps(self, shard: int) -> int:
        """How many steps had ever been added to the shard at the last checkpoint."""
        entry = self.last and self.last.replay.stores[shard]
        return entry["size"] + entry["evicted"] if entry else 0
