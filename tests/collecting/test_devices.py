"""Envs and actors on a GPU, which is a fake one with real values."""

import numpy as np
import pytest
import torch

from distreplay import Agent, Update
from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.preflight import prepare
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.actor import blank_state
from distreplay.core.errors import InputError, RunError
from distreplay.core.snapshot import Weights
from tests.support.agents import RECURRENT, SETTINGS, Case
from tests.support.fake_cuda import CUDA, FakeGpu, fake_cuda
from tests.support.runs import settings
from tests.support.workers import first_snapshot, local_worker

ENVS = 5
ON_DEVICE = f"env.id=tests.support.envs.vector:OnDevice env.vector=true workers.envs={ENVS} workers.random_steps=0"
ECHO = f"{ON_DEVICE} agent.name={__name__}:Echo replay.n_step=1 replay.priority=null"


class Echo(Agent):
    """Its action is its observation, which it then spoils."""

    def __init__(self, settings, obs, action):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def act(self, obs, explore):
        action = obs["obs"].clone()
        obs["obs"].fill_(-7)
        return action

    def update(self, batch):
        return Update(torch.zeros_like(batch.reward), {})


@pytest.fixture(autouse=True)
def gpu():
    with fake_cuda() as gpu:
        yield gpu


def started(overrides):
    """Return a function that has a worker take some steps, and gives all that is stored once it has finished."""
    setup = prepare(load_config({}, settings("unused", overrides)).resolved())
    worker, replay = local_worker(setup)
    snapshot = first_snapshot(setup)

    def collect(steps):
        result = worker.collect(Lease(steps, 0, 60), snapshot)
        if result.error:
            raise result.error
        worker.finish()
        return replay

    return collect


def stored(overrides, steps=12 * ENVS):
    replay = started(overrides)(steps)
    return replay.get(replay.keys())


def assert_true_steps(batch):
    env, calls = batch.obs.T
    is_last = (calls + 1) % (env + 2) == 0
    assert (batch.next_obs == np.column_stack([env, calls + 1 + is_last / 2])).all()
    assert (batch.action == batch.obs).all() and batch.truncated[is_last].all()


@pytest.mark.parametrize(
    ("env", "actor", "dtype"),
    [
        *((env, actor, "float32") for env in ("cpu", "cuda") for actor in ("cpu", "cuda")),
        ("cuda", "cuda", "float64"),
        ("cuda", "cuda", "bfloat16"),
    ],
)
def test_the_actor_sees_what_is_stored_wherever_it_and_the_env_are(env, actor, dtype):
    batch = stored(f"{ECHO} env.kwargs.device={env} env.kwargs.dtype={dtype} workers.device={actor}")
    assert sorted(map(tuple, batch.obs.tolist())) == [(env, calls) for env in range(ENVS) for calls in range(12)]
    assert_true_steps(batch)


def test_an_observation_is_copied_to_the_host_once_and_never_back(monkeypatch):
    collect = started(f"{ECHO} agent.name=td3 env.kwargs.device=cuda workers.device=cuda")
    copies = []
    copy = FakeGpu._copy

    def noted(gpu, target, source, non_blocking=False):
        values = source.contents if source.is_cuda else source
        if values.shape == (ENVS, 2) and values[:, 0].tolist() == list(range(ENVS)):
            copies.append("to the device" if target.is_cuda else "to the host")
        return copy(gpu, target, source, non_blocking)

    monkeypatch.setattr(FakeGpu, "_copy", noted)
    collect(7 * ENVS)
    assert copies == ["to the host"] * 7


@pytest.mark.parametrize("call", [4, 6], ids=["within an episode", "as an episode's first"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_absurd_reading_reaches_neither_the_actor_nor_the_replay(device, call, monkeypatch):
    collect = started(f"{ECHO} env.kwargs.device={device} workers.device={device} env.kwargs.faults=[[{call},3e38]]")
    seen = []
    act = Echo.act
    monkeypatch.setattr(
        Echo, "act", lambda self, obs, explore: seen.append(obs["obs"][1, 1].item()) or act(self, obs, 0)
    )
    replay = collect(12 * ENVS)
    batch = replay.get(replay.keys())
    assert_true_steps(batch)
    assert seen[call - 1 : call + 2] == [call - 1, 3 if call == 4 else 6.5, call + 1]
    assert set(range(11)) - set(batch.obs[batch.obs[:, 0] == 1, 1]) == ({3, 4} if call == 4 else {6})


def test_a_nan_on_the_device_names_its_env():
    with pytest.raises(RunError, match=r"env 1\).*NaN in obs"):
        stored(f"{ECHO} env.kwargs.device=cuda workers.device=cuda env.kwargs.faults=[[4,nan]]")


@pytest.mark.parametrize("view", ["batch", "rows"])
def test_last_observations_that_are_a_view_of_the_observation_are_refused(view):
    with pytest.raises((InputError, RunError), match="the observation's own array"):
        stored(f"{ECHO} env.kwargs.device=cuda env.kwargs.view={view}")


def test_first_priorities_are_the_same_as_on_the_cpu():
    options = f"{ON_DEVICE} agent.name=td3 agent.target_noise=0 replay.priority.alpha=1 workers.random_steps=1000"
    on_cpu, on_gpu = (started(f"{options} workers.device={device}")(40) for device in ("cpu", "cuda"))
    priorities = on_cpu.get_priorities(on_cpu.keys())
    assert len(set(priorities)) > 30
    assert on_gpu.get_priorities(on_gpu.keys()) == pytest.approx(priorities, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", [*SETTINGS, *RECURRENT])
def test_each_agent_acts_as_on_the_cpu(name):
    case = Case(name, **({"noise_repeat": 4} if name == "xqc" else {}))
    plan = AgentPlan(case.settings, case.obs, case.action)
    obs = {path: leaf.numpy() for path, leaf in case.draw(case.obs, 3).items()}
    decisions = []
    for device in (torch.device("cpu"), CUDA):
        actor = TorchActor(plan, TorchStream(1), explores=True, device=device)
        actor.passes.use_graphs(3, np.random.default_rng(0))
        actor.load(Weights(0, Case(name, seed=2).agent.weights()))
        actor.load(Weights(1, case.agent.weights()))
        state = blank_state(actor, 3)
        assert np.isfinite(actor.step(obs, state, True).action).all()
        decisions.append(actor.step(obs, state, False))
    assert decisions[1].action == pytest.approx(decisions[0].action, abs=1e-5)
    assert decisions[1].state == pytest.approx(decisions[0].state, abs=1e-5)
