"""A worker and its shards in this process."""

from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.core.rpc import LocalHandle
from distreplay.core.snapshot import Snapshot, Weights
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.assembly import make_worker


def first_snapshot(setup):
    return Snapshot.of(Weights(0, make_agent(setup.agent, TorchStream(0)).weights()))


def local_worker(setup):
    """Return the worker, and the buffer that it fills."""
    plan = setup.replay
    shards = [LocalHandle(Shard(shard)) for shard in plan.shard_plans(setup.seed("shard"))]
    worker = make_worker(
        env=setup.env,
        agent=setup.agent,
        settings=setup.config.workers,
        replay=plan,
        shards=shards,
        seed=setup.seed("worker"),
        piece_steps=setup.piece_steps,
    )
    return worker, ReplayBuffer.attach(plan, ShardRouter(shards, plan.shards))
