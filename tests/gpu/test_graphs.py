"""CUDA graphs of an update, on this machine's GPU or else on the fake one."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from distreplay import Agent, Update
from distreplay.agents.base import Transitions
from distreplay.agents.learner_group import LearnerGroup
from distreplay.learning.cuda_graph import CudaGraphUpdate
from distreplay.learning.distributed import TorchLearnerGroup, start_rendezvous
from distreplay.learning.rates import ScheduledRates
from distreplay.learning.transfer import PinnedTransfer
from tests.support.learner_groups import HERE
from tests.support.updates import CELLS, OPTIONS, batches, make_case

pytestmark = pytest.mark.usefixtures("is_real")
CUDA = torch.device("cuda", 0)


class Line(Agent):
    """Fits rewards with noise, and then calls `extra` on itself."""

    traceable = True

    def __init__(self, extra):
        super().__init__()
        self.extra = extra
        self.weight = nn.Parameter(torch.ones(3))
        self.total = nn.Buffer(torch.zeros(3))
        self.on_cpu = torch.ones(())
        self.calls = itertools.count()
        self.steps = 0

    def update(self, batch):
        error = batch.obs["obs"] @ self.weight - batch.reward + torch.randn_like(batch.reward)
        error.square().mean().backward()
        next(self.calls)
        self.extra(self)
        with torch.no_grad():
            self.weight -= 0.1 * self.weight.grad
        self.weight.grad = None
        self.updates += 1
        return Update(error.abs(), {})


class PhasedLine(Line):
    def phase(self):
        return int(self.updates) % 10 == 9


def steps(count, rows=(8,)):
    generator = torch.Generator().manual_seed(0)
    for step in range(count):
        values = torch.rand(rows[step % len(rows)], 4, generator=generator).to(CUDA)
        obs, reward = {"obs": values[:, :3].contiguous()}, values[:, 3].contiguous()
        yield Transitions(obs, reward, reward, obs, reward, reward)


def compare(extra, count=12, kind=Line, **options):
    """Train one agent eagerly and one through graphs. They must end alike. Returns the reason for any fallback."""
    eager, captured = kind(extra).to(CUDA), kind(extra).to(CUDA)
    graphed = CudaGraphUpdate(captured)
    errors = []
    for update in (eager.update, graphed):
        torch.manual_seed(0)
        errors.append([update(batch).td_error.detach() for batch in steps(count, **options)])
    np.testing.assert_allclose(*(torch.cat(each).cpu() for each in errors), rtol=1e-5, atol=1e-6)
    for name, array in eager.state().items():
        np.testing.assert_allclose(captured.state()[name], array, rtol=1e-5, atol=1e-6, err_msg=name)
    assert captured.on_cpu == eager.on_cpu
    return graphed.fallback_reason


def rebind(agent):
    agent.total = agent.total + 1


def count_in_python(agent):
    agent.steps += 1
    agent.total.add_(agent.steps % 10 == 0)


def every_tenth(agent):
    if agent.updates % 10 == 9:
        agent.total.add_(1)


def wait_in_a_capture(agent):
    if torch.cuda.is_current_stream_capturing():
        agent.total.sum().item()


FROZEN = {
    "the count": (lambda a: a.total.add_(a.updates), "computes with `updates`"),
    "a slow ramp": (lambda a: a.total.add_((a.updates // 10).float()), "computes with `updates`"),
    "a counter of its own": (lambda a: a.total.add_(a.on_cpu.mul_(0.999)), "changes a tensor on the CPU"),
    "a number in Python": (lambda a: a.total.add_(1e-6 * next(a.calls)), "different operations"),
    "a new tensor of one": (lambda a: a.total.add_(torch.tensor(1e-6 * next(a.calls))), "different operations"),
    "a rare step by the count": (every_tenth, "no `phase` of its own"),
    "a rare step by the count as a number": (lambda a: a.total.add_(int(a.updates) % 10 == 9), "no `phase`"),
    "a rare step by an attribute": (count_in_python, "changes the number `steps`"),
    "a tensor that is replaced": (rebind, "different tensors"),
    "a copy that does not block": (lambda a: a.total.add_(torch.ones(3).to(CUDA, non_blocking=True)), "copies"),
    "noise from the CPU": (lambda a: a.total.add_(torch.rand(())), "random numbers on the CPU"),
    "a wait": (lambda a: a.total.sum().item(), f"waits for the GPU at {__file__}"),
    "other work in a capture": (lambda a: a.total.add_(1 + torch.cuda.is_current_stream_capturing()), "its replay"),
    "a capture that fails": (wait_in_a_capture, "capturing it failed"),
}
SOUND = {
    "nothing": lambda a: None,
    "a constant on the CPU": lambda a: a.total.add_(a.on_cpu * torch.tensor(0.5)),
    "data": lambda a: a.total.data.lerp_(a.weight.data, 0.5),
    "two counts": lambda a: a.updates.add_(1),
}


@pytest.mark.parametrize("name", FROZEN)
def test_what_a_graph_would_freeze_is_named_and_changes_no_result(name):
    extra, reason = FROZEN[name]
    assert reason in compare(extra)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_agent_is_captured(name):
    assert compare(SOUND[name], count=40) is None


def test_a_rare_step_with_a_phase_is_captured():
    assert compare(every_tenth, count=60, kind=PhasedLine) is None


def test_batches_of_another_size_get_a_graph_of_their_own():
    assert compare(SOUND["nothing"], rows=(8, 1)) is None


def test_a_change_that_comes_late_is_found_by_a_later_check():
    graphed = CudaGraphUpdate(Line(lambda a: a.total.add_(next(a.calls) > 10)).to(CUDA))
    for batch in steps(32):
        graphed(batch)
    assert "different operations" in graphed.fallback_reason


def test_a_learner_gives_up_with_the_others():
    class OtherFails(LearnerGroup):
        def maxima(self, values):
            return [1.0]

    agent = Line(SOUND["nothing"]).to(CUDA)
    agent.join(OtherFails())
    graphed = CudaGraphUpdate(agent)
    for batch in steps(6):
        graphed(batch)
    assert "another learner" in graphed.fallback_reason and next(agent.calls) == 6


@pytest.mark.parametrize("label", OPTIONS | CELLS)
def test_graphs_give_the_weights_of_eager_updates(label, is_real):
    if not is_real and label != "clipped":
        pytest.skip("on the fake GPU, the learner's tests replay each agent")
    states = []
    for graphs in (False, True):
        case = make_case(label)
        agent = case.agent.to(CUDA)
        rates, transfer = ScheduledRates(agent, case.settings, CUDA), PinnedTransfer(CUDA)
        update = CudaGraphUpdate(agent) if graphs else agent.update
        torch.manual_seed(0)
        for count in range(60 if is_real else 32):
            rates.seek(count)
            batch, further = transfer.send(batches(case))
            update(batch, **further)
        states.append(agent.state())
    assert update.fallback_reason is None
    for name, array in states[0].items():
        np.testing.assert_allclose(states[1][name], array, atol=1e-4, rtol=1e-3, err_msg=name)


def test_a_graph_holds_the_exchanges_with_another_learner():
    """In NCCL's place, the other learner adds 0.01 to each sum."""

    def allreduce(values, _):
        values.add_(0.01)
        return SimpleNamespace(wait=bool)

    states = []
    for graphs in (False, True):
        case = make_case("dqn", target_every=1, normalize=True)
        agent = case.agent.to(CUDA)
        rendezvous = start_rendezvous(HERE)
        group = TorchLearnerGroup((HERE, rendezvous.port), HERE, 0, 1, torch.device("cpu"))
        group._devices = SimpleNamespace(allreduce=allreduce)
        agent.join(group)
        update = CudaGraphUpdate(agent) if graphs else agent.update
        for _ in range(8):
            update(PinnedTransfer(CUDA).send(batches(case)[0]))
        states.append(agent.state())
    assert update.fallback_reason is None and all(variant.graph for variant in update._variants.values())
    torch.testing.assert_close(*states)
