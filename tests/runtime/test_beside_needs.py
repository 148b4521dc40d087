"""What `check` and Ray are told of runs with a shard or envs beside the learner, or with workers on GPUs."""

from types import SimpleNamespace

import pytest
import torch

from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.runtime import launch
from distreplay.runtime.ray.placement import Node, compare, demands, require_gpus

BESIDE = "replay.on_learner=true workers.on_learner=true"


def needs(overrides, here=False):
    return launch.check(load_config("pendulum_sac", overrides.split()).resolved(), here)


def test_guests_ask_for_no_process_and_their_learner_for_the_memory_of_its_shard():
    run = needs(f"{BESIDE} learner.count=2 learner.device=cpu runtime.address=auto replay.capacity=1e8")
    assert (run.counts["shard"], run.counts["worker"], run.cpus) == (2, 2, 3)
    memory = demands(run, [])["learner"].resources["memory"]
    assert 0 < memory - run.replay.bytes / 2 < 1e9
    assert compare(run, [Node({"CPU": 3, "memory": 2 * memory})], "here") is None
    with pytest.raises(InputError, match=r"2 × learner .* room for 1.* Lower replay\.capacity"):
        compare(run, [Node({"CPU": 3, "memory": 1.9 * memory})], "here")


@pytest.mark.parametrize(
    ("overrides", "gpus", "shares"),
    [
        ("workers.count=2", 4, (1, 1, 1)),
        ("workers.count=3", 3, (1, 0.5, 0.5)),
        ("workers.count=2", 1, (0.501, 0.166, 0.166)),
        ("workers.count=3 learner.count=2", 2, (0.501, 0.249, 0.249)),
        ("workers.count=3 learner.device=cpu", 1, (0, 0.25, 0.25)),
        (f"{BESIDE} learner.count=2", 2, (0.501, 0.499, 0.499)),
    ],
)
def test_workers_and_evaluators_spread_over_the_gpus_that_learners_leave(overrides, gpus, shares):
    run, nodes = needs(f"workers.device=cuda {overrides}"), [Node({"CPU": 16, "GPU": gpus, "memory": 1e10})]
    found = demands(run, nodes)
    assert tuple(found[role].options()["num_gpus"] for role in ("learner", "worker", "evaluator")) == shares
    assert compare(run, nodes, "here") is None
    require_gpus(run, nodes)
    with pytest.raises(InputError, match=r"workers\.device=cpu"):
        require_gpus(run, [Node({"CPU": 16})])


def test_learners_that_share_with_workers_still_need_a_gpu_each():
    run = needs(f"{BESIDE} workers.device=cuda learner.count=4")
    assert run.gpus == 4
    with pytest.raises(InputError, match="needs 4 GPUs, but the cluster at here has 3"):
        compare(run, [Node({"CPU": 16, "GPU": 3, "memory": 1e10})], "here")


def test_a_workers_gpu_is_looked_for_at_the_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=r"workers\.device=cuda needs 1 GPU"):
        needs("workers.device=cuda", here=True)


def test_the_replay_must_fit_in_the_gpus_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=10_000_000))
    million = "replay.on_learner=true replay.capacity=1e6"  # observations of 12 bytes
    with pytest.raises(InputError, match=r"replay\.capacity=1,000,000 needs 12 MB on a learner's GPU"):
        needs(million, here=True)
    assert "for each learner (6 MB of replay, at 12 " in str(needs(f"{million} learner.count=2", here=True)).replace(
        ".0", ""
    )
    assert "GPU memory" not in str(needs(f"{million} learner.device=cpu", here=True))


@pytest.mark.parametrize(
    ("overrides", "advised"),
    [
        ("", []),
        ("learner.batch_size=32768", ["replay"]),
        ("workers.envs=1024", ["workers"]),
        (f"learner.batch_size=32768 workers.envs=1024 {BESIDE}", []),
    ],
)
def test_check_says_when_the_settings_would_pay(overrides, advised):
    text = str(needs(overrides))
    assert [name for name in ("replay", "workers") if f"{name}.on_learner=true would pay" in text] == advised
