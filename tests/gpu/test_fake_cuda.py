"""The fake GPU finds faults that are planted, and lets sound code pass."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.fake_cuda import DeviceFault, fake_cuda


def numbers():
    return torch.arange(6.0, device="cuda")


MIXES = {
    "sum": lambda x: x + torch.ones(6),
    "product": lambda x: torch.ones(2, 6) @ x,
    "join": lambda x: torch.cat([x, torch.ones(1)]),
    "rows from the host": lambda x: x.index_select(0, torch.tensor([1])),
    "rows of the host": lambda x: torch.ones(6)[x.long()],
    "total on the host": lambda x: torch.zeros(()).add_(x.sum()),
    "module left behind": lambda x: torch.nn.Linear(6, 1)(x),
    "numpy": lambda x: np.asarray(x),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x[0] > 1),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "mask": lambda x: x[x > 2],
    "nonzero": lambda x: x.nonzero(),
    "equal": lambda x: torch.equal(x, x),
    "list of rows": lambda x: x[[0, 2]],
    "rows from NumPy": lambda x: x[np.array([0, 2])],
    "blocking copy": lambda x: torch.ones(3).to(x.device),
    "from Python": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "normal": lambda x: torch.normal(x, x + 1),
    "checked distribution": lambda x: torch.distributions.Normal(x, x + 1, validate_args=True),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("fault", MIXES)
def test_a_mix_of_devices_is_refused(fake, fault):
    with pytest.raises(DeviceFault):
        MIXES[fault](numbers())


@pytest.mark.parametrize("fault", WAITS)
def test_a_wait_is_listed_with_its_line_and_can_be_refused(fake, fault):
    WAITS[fault](numbers())
    assert fake.waits[0].startswith(__file__)
    with fake.no_waits(), pytest.raises(DeviceFault, match="waits for the GPU"):
        WAITS[fault](numbers())


def test_sound_code_gives_the_cpus_values_with_no_wait(fake):
    def gradient(x):
        x = x.view(2, 3).clone().requires_grad_()
        y = (x * torch.tensor(2.0)).unsqueeze_(0).sum(1).squeeze_(0)
        y[0] = 5
        return torch.autograd.grad((y[1:] * torch.ones(2, device=x.device)).square().sum(), x)[0]

    with fake.no_waits():
        found = gradient(torch.arange(6.0).pin_memory().to("cuda", non_blocking=True))
    assert found.is_cuda and found.device == torch.device("cuda", 0)
    assert torch.equal(found.cpu(), gradient(torch.arange(6.0)))


def test_a_copy_to_the_host_is_garbage_until_it_is_waited_for(fake):
    copy = torch.empty(6, pin_memory=True).copy_(numbers(), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert copy.isnan().all()
    event.synchronize()
    assert copy.tolist() == [0, 1, 2, 3, 4, 5] and not fake.waits


def test_pinned_memory_may_not_be_reused_during_its_copy(fake):
    staging = torch.zeros(6, pin_memory=True)
    staging.to("cuda", non_blocking=True)
    staging.numpy()[:] = 1
    with pytest.raises(DeviceFault, match="Pinned memory was written"):
        torch.cuda.synchronize()


def test_sums_that_depend_on_the_order_of_threads_are_listed(fake):
    x = (numbers() + 1).requires_grad_()
    x.index_select(0, torch.tensor([0, 0, 1], device="cuda")).sum().backward()
    assert not fake.races
    x.index_select(0, torch.tensor([0, 0, 0], device="cuda")).sum().backward()
    F.adaptive_max_pool2d(x.view(1, 2, 3), 2).sum().backward()
    assert len(fake.races) == 2


def test_a_graph_freezes_what_is_on_the_host(fake):
    total, step, graph = torch.zeros((), device="cuda"), torch.tensor(1.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(step.add_(1))
    for _ in range(3):
        graph.replay()
    assert (total.item(), step.item()) == (6, 2)


def test_the_gpu_has_its_own_random_numbers_which_torchs_seed_sets_too(fake):
    torch.manual_seed(0)
    host, first = torch.get_rng_state(), torch.rand(3, device="cuda")
    assert torch.equal(host, torch.get_rng_state())
    torch.manual_seed(0)
    assert torch.equal(first, torch.rand(3, device="cuda"))


def test_other_threads_have_the_gpu_and_it_is_gone_afterwards():
    found, before = [], torch.cuda.is_available()
    with fake_cuda():
        thread = threading.Thread(target=lambda: found.append(numbers().sum().item()))
        thread.start()
        thread.join()
    assert found == [15] and torch.cuda.is_available() == before and torch.empty(1, device="meta").is_meta
