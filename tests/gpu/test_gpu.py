"""The whole learner on this machine's GPU, or else on the fake one with small networks."""

import numpy as np
import pytest
import torch

from distreplay.collecting.streams import Streams, seed_all
from distreplay.learning.transfer import PinnedTransfer
from tests.support.learners import LOADS, learner

CUDA = torch.device("cuda", 0)
SAC = "SAC 256 × 256"


def test_results_come_back_whole_and_in_order(is_real):
    transfer, back = PinnedTransfer(CUDA), []
    for step in range(100):
        moved = transfer.send({"x": torch.full((100_000 if is_real else 10,), float(step))})
        assert transfer.send(moved)["x"] is moved["x"]
        transfer.fetch(step, {"x": moved["x"] * 2})
        back += transfer.fetched()
    back += transfer.fetched(everything=True)
    assert [(label, set(arrays["x"].tolist())) for label, arrays in back] == [(n, {2.0 * n}) for n in range(100)]


@pytest.mark.parametrize("load", LOADS)
def test_learners_of_one_seed_end_with_the_same_bits(load, is_real):
    if not is_real:
        pytest.skip("only a real GPU's threads race")
    states = []
    for _ in range(2):
        gpu, _ = learner(load, "cuda", batch_size=64)
        gpu.learn(30, 0.4, np.inf)
        states.append(gpu.state().arrays)
    np.testing.assert_equal(*states)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("load", LOADS)
def test_a_learner_sends_every_priority_and_its_state_opens_on_a_cpu(load, precision, is_real):
    if not is_real and (load, precision) != (SAC, "float32"):
        pytest.skip("the fake GPU has its own test of each agent")
    gpu, replay = learner(load, "cuda", small=not is_real, precision=precision, batch_size=8)
    report = gpu.learn(30, 0.4, np.inf)
    assert report.note is None and "as a CUDA graph" in gpu.device() and report.updates == 30
    sent, rows = replay.stats()["updates"], 30 * 8 * len(replay.spec.priorities)
    assert rows < sent <= rows * replay.spec.sequences.length if replay.spec.sequences else sent == rows
    cpu, _ = learner(load, "cpu", state=gpu.state(), small=not is_real, batch_size=2)
    assert cpu.learn(1, 0.4, np.inf).updates == 31


def test_an_envs_seed_and_draws_leave_the_learners_numbers_alone(is_real):
    states = []
    for env in (lambda: None, lambda: (torch.manual_seed(0), torch.rand(5, device=CUDA))):
        gpu, _ = learner(SAC, "cuda", small=True, batch_size=8)
        for _ in range(3):
            env()
            gpu.learn(2, 0.4, np.inf)
        env()
        states.append(gpu.state().arrays)
    np.testing.assert_equal(*states)


def test_a_resumed_learner_goes_on_with_its_random_numbers(is_real):
    first, _ = learner(SAC, "cuda", small=True, batch_size=8)
    first.learn(2, 0.4, np.inf)
    second, _ = learner(SAC, "cuda", state=first.state(), small=True, batch_size=8)
    np.testing.assert_equal(second.state().arrays, first.state().arrays)


def test_each_loop_of_envs_has_its_own_numbers_on_the_gpu(is_real):
    def draw(streams):
        with streams:
            return torch.rand(3, device=CUDA).tolist()

    alone, among_others, other = Streams(1), Streams(1), Streams(2)
    expected = [draw(alone), draw(alone)]
    found = [draw(among_others), draw(other), draw(among_others)]
    assert found[::2] == expected and len({tuple(numbers) for numbers in found}) == 3
    with other:
        seed_all(1)
    assert draw(other) == expected[0]


def test_a_stream_in_which_the_gpu_is_first_used_seeds_it_afterwards(is_real, monkeypatch):
    torch.cuda.init()
    generators, late = torch.cuda.default_generators, Streams(1)
    monkeypatch.setattr(torch.cuda, "default_generators", ())
    with late:
        monkeypatch.setattr(torch.cuda, "default_generators", generators)
    with late:
        found = torch.rand(3, device=CUDA)
    with Streams(1):
        assert torch.equal(found, torch.rand(3, device=CUDA))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_float32_is_not_tf32_and_kernels_repeat_whatever_an_env_has_set(precision, is_real):
    gpu, _ = learner(SAC, "cuda", small=True, precision=precision)
    cudnn = torch.backends.cudnn
    cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32 = True, False, True
    torch.backends.cuda.matmul.allow_tf32 = precision == "float32"
    gpu.learn(1, 0.4, np.inf)
    assert (cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32) == (False, True, precision == "bfloat16")
    assert not torch.backends.cuda.matmul.allow_tf32
    if precision == "float32":
        images, weight = torch.randn(2, 64, 64, 8, 8)
        exact = torch.conv2d(images.double(), weight.double())
        assert (torch.conv2d(images.to(CUDA), weight.to(CUDA)).cpu() - exact).abs().max() < 5e-3  # TF32: 6e-2
