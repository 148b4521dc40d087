"""The learner, its precision, and what several learners rest on."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.sac_settings import SACSettings
from distreplay.agents.networks.torsos import MLP
from distreplay.agents.tensors import each_tensor
from distreplay.learning.hardware import cpu_has_bfloat16
from distreplay.learning.settings import LearnerSettings
from distreplay.learning.transfer import Transfer
from distreplay.runtime.learner_assembly import make_learner
from tests.support.agents import Case, changed, masked
from tests.support.learner_groups import HERE, join, together
from tests.support.learners import learner_on, plans


@pytest.mark.parametrize("members", [None, 3])
def test_a_wide_networks_gradients_are_autograds(members):
    network, x = MLP(5, (8, 128), 1, members), torch.randn(16, 5, requires_grad=True)
    plain = x
    for index, (weight, bias) in enumerate(network.layers):
        plain = (plain.relu() if index else plain) @ weight + bias
    scale, inputs = torch.randn_like(plain), [x, *network.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad((out * scale).sum(), inputs) for out in (network(x), plain)))


@pytest.mark.parametrize("name", ["sac", "drq"])
def test_bfloat16_stays_close_and_saves_float32(name):
    full, mixed, errors = Case(name), Case(name), []
    mixed.agent.use_precision(torch.bfloat16)
    for case in (full, mixed):
        torch.manual_seed(0)
        errors.append(case.update().td_error)
    assert 0 < (errors[0] - errors[1]).abs().max() < 0.02 and errors[1].dtype == torch.float32
    full.agent.load_state(mixed.agent.state())
    assert not changed(full.agent.state(), mixed.agent.state())


@pytest.mark.parametrize(
    ("flags", "width", "compiled", "expected"),
    [
        ("avx512_bf16", 64, True, "bfloat16"),
        ("avx512_bf16", 64, False, "float32"),
        ("avx512_bf16", 32, True, "float32"),
        ("avx512_bf16", 128, False, "bfloat16"),
        ("avx512_bf16 amx_bf16", 64, True, "float32"),
        ("avx2", 256, True, "float32"),
    ],
)
def test_auto_takes_bfloat16_for_narrower_layers_in_a_compiled_update(flags, width, compiled, expected, monkeypatch):
    monkeypatch.setattr("distreplay.learning.hardware.cpu_features", lambda *_: flags.split())
    plan, replay = plans(SACSettings(hidden=(width, width)), (3,), 100)
    assert learner_on(replay, plan, LearnerSettings(device="cpu", compile=compiled)).hardware().precision == expected


def test_bfloat16_is_read_from_the_cpus_flags(tmp_path):
    for flags, expected in (("avx2 avx512_bf16 sse", True), ("amx_bf16", True), ("avx2 avx512f", False)):
        (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
        assert cpu_has_bfloat16(tmp_path / "cpuinfo") is expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dqn", {}),
        ("sac", {}),
        ("sunrise", {}),
        ("td3", {"behaviour_cloning": 2.5, "actor_every": 1}),
        ("tqc", {}),
        ("xqc", {"torso": "layer_norm"}),
    ],
)
def test_a_step_of_two_agents_is_one_agents_step_on_the_joined_batch(name, options, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.3))  # the same noise however rows are split
    one, *two = (Case(name, normalize=True, grad_clip=0.5, **options) for _ in range(3))
    join(two)
    for _ in range(3):
        batch = masked(one, one.batch(32))
        one.agent.update(batch)
        halves = [each_tensor(lambda x, half=half: x.chunk(2)[half], batch) for half in range(2)]
        together(lambda case, half: case.agent.update(half), two, halves)
    assert not changed(two[0].agent.state(), two[1].agent.state())
    for key, expected in one.agent.state().items():
        np.testing.assert_allclose(two[0].agent.state()[key], expected, rtol=1e-3, atol=2e-6, err_msg=key)


def test_learners_with_batch_norm_average_its_statistics_and_stay_equal():
    two = [Case("xqc"), Case("xqc")]
    join(two)
    for update in range(4):
        batches = [two[0].batch(16) for _ in two]
        together(lambda case, batch: case.agent.update(batch), two, batches)
        if not update:
            joined = torch.cat([batch.obs["obs"] for batch in batches])
            torch.testing.assert_close(two[0].agent.actor.input_norm.mean[0], 0.01 * joined.mean(0))
    assert not changed(two[0].agent.state(), two[1].agent.state())


@pytest.mark.parametrize("ready", [True, False])
def test_a_devices_results_come_back_four_updates_later_however_soon_they_are_ready(ready):
    transfer, back = Transfer(), []
    for update in range(7):
        transfer._results.append((update, {}, SimpleNamespace(query=lambda: ready, synchronize=lambda: None)))
        back.append([label for label, _ in transfer.fetched()])
    assert back == [[], [], [], [], [0], [1], [2]]
    assert [label for label, _ in transfer.fetched(everything=True)] == [3, 4, 5, 6]


def test_sunrise_sorts_no_booleans():
    case = Case("sunrise")
    batch, sorted_types = masked(case, case.batch()), []

    class Sorts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket is torch.ops.aten.sort:
                sorted_types.append(args[0].dtype)
            return function(*args, **kwargs or {})

    with Sorts():
        case.agent.update(batch)
    assert sorted_types and torch.bool not in sorted_types


def two_learners(settings):
    learners, seen = [], [[], []]
    for rank in range(2):
        plan, replay = plans(settings, (17,), 200, draws_seed=rank)
        replay.update_priorities(replay.keys(), np.arange(1, 201.0))
        options = LearnerSettings(count=2, device="cpu", batch_size=4)
        seed = np.random.SeedSequence(0)
        learner = make_learner(
            agent=plan, settings=options, replay=replay.plan, shards=replay.router.handles, seed=seed, rank=rank
        )
        batches = learner._source._streams["main"].batches
        get = batches.get
        batches.get = lambda timeout, get=get, rank=rank: (seen[rank].append(get(timeout)), seen[rank][-1])[1]
        learners.append(learner)
    rendezvous = learners[0].start_rendezvous(HERE)
    together(lambda learner: learner.join(rendezvous, HERE), learners)
    return learners, seen


def test_learners_draw_their_own_batches_weigh_them_as_one_and_stay_equal():
    learners, seen = two_learners(SACSettings(hidden=(8,)))
    together(lambda learner: learner.learn(20, 0.7, np.inf), learners)
    for first, second in zip(*seen, strict=True):
        expected = np.concatenate([first.probability, second.probability]) ** -0.7
        np.testing.assert_allclose(np.concatenate([first.weight, second.weight]), expected / expected.max(), rtol=1e-5)
    assert len(seen[0]) == 20 and sorted(seen[0][0].step) != sorted(seen[1][0].step)
    assert not changed(*(learner.agent.state() for learner in learners))


def test_learners_stop_together_when_one_runs_out_of_time():
    learners, _ = two_learners(DQNSettings(hidden=(8,)))
    reports = together(lambda learner, seconds: learner.learn(1000, 0.4, seconds), learners, (0, np.inf))
    assert reports[0].updates == reports[1].updates == 1
