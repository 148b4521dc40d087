"""The learner's GPU path. It needs torch, numba and pytest alone: `python -m pytest tests/gpu`."""

import numpy as np
import pytest
import torch

from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.sac_settings import SACSettings
from distreplay.agents.algorithms.td3_settings import TD3Settings
from distreplay.agents.base import Transitions
from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.core.schedule import Schedule
from distreplay.learning.cuda_graph import CudaGraphUpdate
from distreplay.learning.rates import ScheduledRates
from distreplay.learning.transfer import PinnedTransfer
from tests.support.learners import LOADS, learner, plans

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
CUDA = torch.device("cuda", 0)


def batch(discrete):
    obs, next_obs, (reward, discount, weight) = *torch.randn(2, 32, 17), torch.rand(3, 32)
    action = torch.randint(6, (32,)) if discrete else torch.rand(32, 6)
    return Transitions({"obs": obs}, action, reward, {"obs": next_obs}, discount, weight)


@pytest.mark.parametrize(
    "settings",
    [
        DQNSettings(target_every=7),
        TD3Settings(target_noise=0, normalize=True),
        DQNSettings(torso="batch_norm", weight_decay=0.1, lr=Schedule(start=1e-3, end=0, steps=30)),
    ],
)
def test_graphs_give_the_weights_of_plain_updates(settings):
    plan, transfer = plans(settings, (17,), 1000)[0], PinnedTransfer(CUDA)
    plain, captured = (make_agent(plan, TorchStream(0), CUDA) for _ in range(2))
    graphed = CudaGraphUpdate(captured)
    for update in range(60):
        for agent in (plain, captured):
            ScheduledRates(agent, settings, CUDA).seek(update)
        moved = transfer.send(batch(settings.name == "dqn"))
        torch.testing.assert_close(graphed(moved).td_error, plain.update(moved).td_error, atol=1e-3, rtol=1e-3)
    assert graphed.fallback_reason is None
    for name, array in plain.state().items():
        np.testing.assert_allclose(captured.state()[name], array, atol=1e-3, err_msg=name)


def test_an_update_that_waits_for_the_gpu_falls_back_and_says_where():
    agent = make_agent(plans(SACSettings(), (17,), 1000)[0], TorchStream(0), CUDA)
    update, transfer = agent.update, PinnedTransfer(CUDA)
    agent.update = lambda batch: (batch.reward.sum().item(), update(batch))[1]
    graphed = CudaGraphUpdate(agent)
    for _ in range(10):
        graphed(transfer.send(batch(False)))
    assert "waits for the GPU" in graphed.fallback_reason and agent.updates == 10


def test_results_come_back_whole_and_in_order():
    transfer, back = PinnedTransfer(CUDA), []
    for step in range(100):
        moved = transfer.send({"x": torch.full((100_000,), float(step))})
        transfer.fetch(step, {"x": moved["x"] * 2})
        back += transfer.fetched()
    back += transfer.fetched(everything=True)
    assert [(label, set(arrays["x"].tolist())) for label, arrays in back] == [(n, {2.0 * n}) for n in range(100)]


@pytest.mark.parametrize("load", LOADS)
def test_learners_of_one_seed_end_with_the_same_bits(load):
    states = []
    for _ in range(2):
        gpu, _ = learner(load, "cuda", batch_size=16)
        gpu.learn(30, 0.4, np.inf)
        states.append(gpu.state().arrays)
    np.testing.assert_equal(*states)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("load", LOADS)
def test_a_learner_sends_every_priority_and_its_state_opens_on_a_cpu(load, precision):
    gpu, replay = learner(load, "cuda", precision=precision, batch_size=16)
    report = gpu.learn(30, 0.4, np.inf)
    assert report.note is None and "as a CUDA graph" in gpu.device() and report.updates == 30
    sent, rows = replay.stats()["updates"], 30 * 16 * len(replay.spec.priorities)
    assert rows < sent <= rows * replay.spec.sequences.length if replay.spec.sequences else sent == rows
    cpu, _ = learner(load, "cpu", state=gpu.state(), batch_size=16)
    assert cpu.learn(1, 0.4, np.inf).updates == 31
