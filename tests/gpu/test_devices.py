"""Every agent and the whole learner on the fake GPU: no mix of devices, no wait, and no sum that threads race for."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces

from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.networks.distributions import Categorical
from distreplay.agents.networks.encoders import AdaptiveMaxPool
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.learning.cuda_graph import CudaGraphUpdate
from distreplay.learning.distributed import TorchLearnerGroup, start_rendezvous
from distreplay.learning.rates import ScheduledRates
from distreplay.learning.transfer import PinnedTransfer
from tests.agents.test_choices import masked_case
from tests.agents.test_recurrent import sequences
from tests.support.agents import RECURRENT, Case, image, vector
from tests.support.fake_cuda import CPU, CUDA, DeviceFault
from tests.support.learners import LOADS, learner
from tests.support.updates import OPTIONS, batches, make_case

HERE = "127.0.0.1"
BRANCHES = spaces.MultiDiscrete([2, 5, 3])
MORE = {
    "dqn_branches": ("dqn", {"action": BRANCHES}),
    "btr_branches": ("btr", {"action": BRANCHES}),
    "mixed_actions": ("sac", {"action": spaces.Tuple([vector(2), BRANCHES])}),
    "sunrise_images": ("sunrise", {"obs": image(16, 20, 3)}),
    "pooled_encoder": ("dqn", {"obs": image(8, 8, 3), "encoder": EncoderSettings(kind="pooled", channels=(4, 4))}),
}


def updated(label, device, guard):
    """A case's state after two updates and its greedy actions. `guard` is around all that uses the device."""
    case = make_case(label) if label in OPTIONS else Case(MORE[label][0], **MORE[label][1])
    agent = case.agent.to(device)
    rates = ScheduledRates(agent, case.settings, device)
    for count in range(2):
        given = batches(case)
        torch.manual_seed(count)
        with guard():
            batch, further = given if device == CPU else PinnedTransfer(device).send(given)
            rates.seek(count)
            assert agent.update(batch, **further).td_error.device == device
    with guard(), torch.no_grad():
        assert agent.td_error(batch).device == device
        agent.act(batch.obs, True, **{name: x for name, x in batch.extra.items() if name == "past_actions"})
        actions = agent.act(batch.obs, False)
    return agent.state() | {"actions": actions.cpu().numpy()}


@pytest.mark.parametrize("label", [*OPTIONS, *MORE])
def test_an_agent_on_a_gpu_never_waits_and_learns_as_on_a_cpu(label, fake, monkeypatch):
    if "sunrise" in label:  # it pads its members' rows on a GPU, and so draws more noise
        monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.3))
    found = updated(label, CUDA, fake.no_waits)
    assert not fake.races
    for name, array in updated(label, CPU, fake.no_waits).items():
        np.testing.assert_allclose(found[name], array, rtol=1e-3, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("name", ["dqn", "btr", "sac", "r2d2", "recurrent_sac"])
def test_action_masks_and_memories_stay_on_the_gpu(name, fake):
    case = masked_case(name, **{"cell_width": 4} if name in RECURRENT else {})
    agent = case.agent.to(CUDA)
    batch = sequences(case) if name in RECURRENT else case.batch()
    batch, obs = PinnedTransfer(CUDA).send((batch, case.draw(case.obs, 8)))
    memory = torch.zeros(8, agent.memory_size, device=CUDA)
    with fake.no_waits():
        agent.update(batch)
        with torch.no_grad():
            actions = agent.act_recurrent(obs, memory, True)[0] if name in RECURRENT else agent.act(obs, True)
    assert actions.is_cuda and not fake.races


@pytest.mark.parametrize("load", LOADS)
def test_a_learner_replays_graphs_and_waits_only_at_the_end_of_a_lease(load, fake):
    gpu, _ = learner(load, "cuda", small=True, batch_size=8)
    while gpu.learn(1, 0.4, np.inf).note is None and fake.replays < 3:
        pass
    gpu.learn(2, 0.4, np.inf)
    fake.waits.clear()
    replays = fake.replays
    report = gpu.learn(4, 0.4, np.inf)
    assert report.note is None and fake.replays == replays + 4 and not fake.races
    assert len(set(fake.waits)) == 1 and len(fake.waits) <= len(report.metrics) and len(fake.pools) == 1, fake.waits
    gpu.preview()


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda q: q + torch.zeros(q.shape), "mixes tensors"), (lambda q: q / q.abs().max().item(), "waits for the GPU")],
)
def test_a_fault_that_is_planted_in_an_agent_is_found(fault, message, fake, monkeypatch):
    sound = SAC.q
    monkeypatch.setattr(SAC, "q", lambda *given: fault(sound(*given)))
    with pytest.raises(DeviceFault, match=message):
        updated("sac", CUDA, fake.no_waits)


@pytest.mark.parametrize("label", ["xqc", "sunrise", "cloning"])
def test_the_exchanges_of_several_learners_are_on_the_gpu_and_in_the_graph(label, fake, monkeypatch):
    exchanges = torch.zeros((), device=CUDA)

    class Nccl:
        Options = SimpleNamespace

        def __init__(self, *_):
            pass

        def allreduce(self, values, op):
            assert values.is_cuda
            exchanges.add_(1)
            return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    case, rendezvous = make_case(label, normalize=True, actor_every=1, target_every=1), start_rendezvous(HERE)
    case.agent.to(CUDA).join(TorchLearnerGroup((HERE, rendezvous.port), HERE, 0, 1, CUDA))
    graphed, counts = CudaGraphUpdate(case.agent), []
    for _ in range(5):
        graphed(PinnedTransfer(CUDA).send(batches(case)[0]))
        counts.append(exchanges.item())
    assert graphed.fallback_reason is None and fake.replays == 2
    assert counts[4] - counts[3] == counts[0] > 2


def test_a_capture_that_breaks_leaves_the_allocator_in_order(fake):
    case = make_case("sac")
    agent, update = case.agent.to(CUDA), case.agent.update
    agent.update = lambda batch: (fake.is_capturing() and batch.reward.cpu(), update(batch))[1]
    graphed = CudaGraphUpdate(agent)
    for _ in range(6):
        graphed(PinnedTransfer(CUDA).send(case.batch()))
    assert "capturing it failed" in graphed.fallback_reason and not fake.allocator_is_stuck


@pytest.mark.parametrize(("sides", "size"), [((11, 11), (6, 6)), ((14, 5), (6, 5)), ((27, 20), (6, 6))])
def test_pooling_on_a_gpu_has_torchs_values_and_gradients_even_at_ties(sides, size, fake):
    x, scale = torch.randint(3, (2, 3, *sides)).float().requires_grad_(), torch.randn(2, 3, *size)
    expected, found = F.adaptive_max_pool2d(x, size), AdaptiveMaxPool(size)(x.cuda()).cpu()
    assert torch.equal(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad((y * scale).sum(), x) for y in (found, expected)))
    assert not fake.races


def test_a_projection_on_a_gpu_is_the_exact_sum_and_keeps_a_nan(fake):
    head, probabilities, moved = Categorical(101, -5, 5), (9 * torch.randn(6, 101)).softmax(1), 4 * torch.randn(6, 101)
    moved[0] = 0.25  # as at a termination
    moved[1, 3] = torch.nan
    expected = head.project(probabilities, moved)
    found = head.cuda().project(probabilities.cuda(), moved.cuda()).cpu()
    assert found[1].isnan().any() and not fake.races
    torch.testing.assert_close(found[[0, 2, 3, 4, 5]], expected[[0, 2, 3, 4, 5]], rtol=2e-6, atol=1e-15)
