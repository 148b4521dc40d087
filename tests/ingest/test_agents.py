"""Every agent learns from a person's steps: from the client's spool to an update, they fill their share as executed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from distreplay.agents.algorithms.registry import ALGORITHMS
from distreplay.agents.build import make_agent
from distreplay.agents.prior.file import write_prior
from distreplay.agents.prior.fit import fit_prior
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.ingest_limits import IngestLimits
from distreplay.checks.preflight import prepare
from distreplay.client.message import Message
from distreplay.client.spool import Spool
from distreplay.config.schema import load_config
from distreplay.core.actions import ActionParts
from distreplay.core.rpc import LocalHandle
from distreplay.core.spaces import Space
from distreplay.learning.source import ReplaySource
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ingest.delivery import Delivery
from distreplay.runtime.ingest.messages import MessageReader
from distreplay.runtime.ingest.opening import describe
from tests.support import spools
from tests.support.runs import settings
from tests.support.spool_fuzz import drain

COMMON = "ingest.port=0 ingest.epsilon=0.1 runtime.mode=serial replay.shards=2 workers.piece_steps=4"
SWING = "env.id=Pendulum-v1"
CHOICES = "env.id=CartPole-v1"
PIXELS = (
    "env.id=distreplay.envs.tasks.dot:Dot env.frame_stack=2 "
    "agent.encoder={channels: [4], kernels: [3], strides: [2], latent: 8}"
)
GOALS = "env.id=distreplay.envs.tasks.bitflip:BitFlip replay.hindsight={}"
SEQUENCES = "agent.cell_width=4 agent.sequences={length: 4, burn_in: 2}"
CASES = [
    f"sac {SWING} agent.self_imitation={{}} agent.prior.path=PRIOR env.frame_stack=2",
    f"sac {CHOICES}",
    f"sunrise {SWING} replay.priority={{}}",
    f"xqc {SWING} env.frame_stack=2",
    f"td3 {SWING} replay.n_step=3",
    f"tqc {SWING}",
    f"recurrent_sac {SWING} {SEQUENCES} env.frame_stack=2",
    f"drq {PIXELS}",
    f"ksl {PIXELS}",
    f"dqn {GOALS} env.frame_stack=2",
    f"btr {CHOICES}",
    f"r2d2 {GOALS} {SEQUENCES} replay.priority={{}}",
]
STEPS = 14
HELPED = (5, 6)  # neither begins a sequence
ROWS = 32


def play(spool, rng):
    """The policy always takes the lowest action, and the person the highest."""
    run = spool.run
    (leaf,) = run.action.leaves.values()
    obs = {path: np.clip(0, one.low, one.high).astype(one.dtype) for path, one in run.obs.leaves.items()}
    spools.begin(spool, obs)
    for step in range(STEPS):
        action = leaf.high if step in HELPED else leaf.low
        ends = False, step == STEPS - 1
        spools.step(spool, action, obs, rng.random(), ends, {"is_intervention": step in HELPED})


def a_prior():
    return fit_prior([np.zeros((20, 1), np.float32)] * 2, Space.of(spaces.Box(-2, 2, (1,)), "action"), updates=1)[0]


def test_the_cases_have_every_agent():
    assert {case.split()[0] for case in CASES} == {kind.name for kind in ALGORITHMS}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.split()[0])
def test_a_persons_steps_fill_half_of_each_batch(case, tmp_path):
    if "PRIOR" in case:
        write_prior(tmp_path / "prior", a_prior())
    words = settings(tmp_path, f"{COMMON} agent.name={case.replace('PRIOR', str(tmp_path / 'prior'))}")
    setup = prepare(load_config({"workers": {"count": 0}}, words))
    plan = setup.replay
    agent = make_agent(setup.agent, TorchStream(0))
    run = describe(setup, SimpleNamespace(run_id="a", began_without_id=False), IngestLimits(setup), agent.memory_size)
    shards = [LocalHandle(Shard(one)) for one in plan.shard_plans(setup.seed("shard"))]
    delivery = Delivery(plan)
    for index, shard in enumerate(shards):
        delivery.set_shard(index, shard)

    spool = Spool(tmp_path / "spool", 10**8)
    spool.use_for(run)
    for seed in range(3):
        play(spool, np.random.default_rng(seed))
    reader = MessageReader(plan, run)
    for stretch, tensors in drain(spool):
        message = Message([tensors])
        delivery.store("arm", reader.read("arm", stretch.first, message.part(0, message.size)))
    spool.close()

    replay = ReplayBuffer.attach(plan, ShardRouter(shards, plan.shards), 0)
    assert (len(replay), replay.stats()["interventions"]) == (3 * STEPS, 3 * len(HELPED))
    source = ReplaySource(
        replay=replay, agent=setup.agent, memory_size=agent.memory_size, batch_size=ROWS, max_staleness=0
    )
    batches = {name: drawn.tensors for name, drawn in source.draw(1.0, 0).items()}
    highest = torch.tensor(ActionParts(setup.agent.action).leaf.high).flatten()
    for batch in batches.values():
        if hasattr(batch, "trained"):
            helped = (batch.action.reshape(*batch.trained.shape, -1) == highest).all(2)
            helped = (helped & batch.trained).any(1)
        else:
            helped = (batch.action.reshape(ROWS, -1)[:, : len(highest)] == highest).all(1)
        if plan.hindsight and plan.spec.sequences:  # a new goal may end a sequence before the person acts
            assert helped[ROWS // 2 :].any()
        else:
            assert helped[ROWS // 2 :].all()
        assert not helped[: ROWS // 2].any()
    update = agent.update(batches.pop("main"), **batches)
    assert all(torch.as_tensor(value).isfinite().all() for value in update.metrics.values())
    assert all(np.isfinite(weights).all() for weights in agent.weights().values())
