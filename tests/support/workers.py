"""A worker and its shards in this process."""

from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.preflight import prepare
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.rpc import LocalHandle
from distreplay.core.snapshot import Snapshot, Weights
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.assembly import make_worker
from tests.support.runs import settings


def first_snapshot(setup):
    return Snapshot.of(Weights(0, make_agent(setup.agent, TorchStream(0)).weights()))


def local_worker(setup, shard_device=None, **options):
    """Return the worker, and the buffer that it fills."""
    plan = setup.replay
    shards = [LocalHandle(Shard(shard, shard_device)) for shard in plan.shard_plans(setup.seed("shard"))]
    worker = make_worker(
        env=setup.env,
        agent=setup.agent,
        settings=setup.config.workers,
        replay=plan,
        shards=shards,
        seed=setup.seed("worker"),
        piece_steps=setup.piece_steps,
        **options,
    )
    return worker, ReplayBuffer.attach(plan, ShardRouter(shards, plan.shards))


def dqn_setup(overrides):
    return prepare(load_config("cartpole_dqn", settings("unused", f"replay.n_step=1 {overrides}")).resolved())


def collected_steps(overrides, steps=60):
    return collect_all(dqn_setup(overrides), steps)


def collect_all(setup, steps, seconds=60):
    """Have a worker take that many steps. Returns all that it stored, and its games' outcomes."""
    worker, replay = local_worker(setup)
    result = worker.collect(Lease(steps, 0, seconds), first_snapshot(setup))
    worker.finish()
    worker.close()
    if result.error:
        raise result.error
    return replay.get(replay.keys()), result.outcomes
