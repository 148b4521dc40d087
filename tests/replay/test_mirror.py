"""A shard beside a learner. test_against_twin.py compares it with the twin under every option."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from distreplay import Episode, Hindsight, Prioritized, ReplayBuffer, SequenceSpec
from distreplay.core.errors import RunError
from distreplay.learning import shard_device
from distreplay.learning.shard_device import TorchDevice
from distreplay.replay.plan import BufferPlan
from distreplay.replay.spec import Spec
from tests.support.buffers import ACTION, assert_follows, at_goal, buffer, content, episode
from tests.support.exercise import NAMED, Exercise
from tests.support.fake_cuda import fake_cuda
from tests.support.frames import add
from tests.support.mirrors import HalfMirrored, Mirrored, MirroredApart, MirroredOnGpu
from tests.support.twin import film

VECTOR = spaces.Box(-1, 1, (100,))
IMAGE = spaces.Box(0, 255, (32, 32), np.uint8)
CAMERA = spaces.Dict(image=IMAGE, state=VECTOR)
ODD = spaces.Dict(
    a_byte=spaces.Box(0, 9, (1,), np.uint8),  # so that no field after it is aligned
    depth=spaces.Box(0, 60_000, (33, 33), np.uint16),
    double=spaces.Box(-1, 1, (3,), np.float64),
    flags=spaces.Box(0, 1, (4,), bool),
    half=spaces.Box(-1, 1, (2, 3), np.float16),
    keys=spaces.MultiBinary(3),
    level=spaces.Discrete(7, start=-3),
    nested=spaces.Tuple((spaces.MultiDiscrete([3, 4]), spaces.Box(0, 9, (), np.uint16))),
    nothing=spaces.Box(-1, 1, (0,)),
)


def sampled(space, steps, seed=0):
    """An episode of random observations."""
    space.seed(seed)
    leaves = Spec.of(space, ACTION).obs
    rows = [leaves.flatten(space.sample()) for _ in range(steps + 1)]
    obs = leaves.nest({path: np.array([row[path] for row in rows]) for path in leaves.leaves})
    return Episode(obs=obs, action=np.zeros(steps, int), reward=np.zeros(steps), terminated=False)


@pytest.mark.parametrize("kind, shards", [(Mirrored, 1), (MirroredApart, 1), (HalfMirrored, 2)])
def test_values_of_any_dtype_come_as_they_were_added(kind, shards):
    replay = buffer(30, kind, ODD, shards=shards, n_step=2)
    flatten = replay.spec.obs.flatten
    added = []
    for number in range(8):
        added.append(sampled(ODD, 6, number))
        replay.add(added[-1])
        batch = next(replay.batches(20, on_device=True))
        for found, steps in ((batch.obs, batch.step), (batch.next_obs, np.minimum(batch.step + 2, 6))):
            for path, values in flatten(found).items():
                expected = np.array([flatten(added[e].obs)[path][t] for e, t in zip(batch.episode, steps, strict=True)])
                np.testing.assert_array_equal(np.asarray(values), expected, strict=True)
    assert isinstance(batch.obs["depth"], torch.Tensor)


@pytest.mark.parametrize("length", [None, 9])
@pytest.mark.parametrize("shape", [(32, 32), (33, 35)])
def test_a_batch_that_is_written_past_the_caches_is_the_same(shape, length, monkeypatch):
    monkeypatch.setattr(shard_device, "STREAMED_BYTES", 0)
    stack = spaces.Box(0, 255, (4, *shape), np.uint8)
    batches = []
    for kind in (ReplayBuffer, Mirrored):
        replay = buffer(30, kind, stack, frame_stack=4, n_step=3, priority=Prioritized(), seed=0)
        for steps in (20, 3, 12):
            add(replay, film(steps, np.random.default_rng(steps), shape))
        batches.append(replay.sample_windows(13, length) if length else replay.sample(13))
    expected, found = batches
    np.testing.assert_array_equal(found.obs, expected.obs, strict=True)
    np.testing.assert_array_equal(found.next_obs, expected.next_obs, strict=True)


def test_floats_that_are_stored_as_bytes_come_as_bytes():
    replay = buffer(30, MirroredApart, spaces.Box(0, 1, (1,)), storage={"obs": "uint8"})
    replay.add(replace(episode(1), obs=np.float32([[0.2], [1.0]])))
    batch = next(replay.batches(1, decode=False, on_device=True))
    assert batch.obs.dtype == torch.uint8 and (batch.obs.item(), batch.next_obs.item()) == (51, 255)


@pytest.mark.parametrize("kind", [Mirrored, MirroredApart])
def test_a_batch_outlasts_later_draws_and_the_eviction_of_its_rows(kind):
    replay = buffer(10, kind)
    replay.add(episode(9))
    batches = replay.batches(8, on_device=True)
    first = next(batches)
    replay.add(episode(9, first=100))
    assert next(batches).obs.min() >= 100
    assert first.obs[:, 0].tolist() == first.step.tolist()


def test_the_mirror_follows_a_store_of_demonstrations_as_it_grows():
    replay = buffer(10, MirroredApart, demo_share=0.5)
    replay.add(episode(5, first=-10))
    for number in range(3):
        replay.add(episode(900, first=1000 * number), demo=True)
        batch = replay.sample(200)
        assert (batch.obs[:100] < 0).all()
        assert (batch.obs[100:, 0] == 1000 * (batch.episode[100:] - 1) + batch.step[100:]).all()


def test_the_mirror_follows_a_persons_steps_as_they_move_and_episodes_that_are_set_aside():
    replay = buffer(40, MirroredApart, CAMERA, demo_share=0.5)
    added = [sampled(CAMERA, 5, number) for number in range(20)]
    added[0].info = {"is_intervention": np.ones(5, bool)}
    replay.add(added[0])
    for number in range(1, 20):
        replay.add(added[number])
        replay.set_aside([number - 1] if number > 1 else [])
        batch = replay.sample(10)
        assert batch.episode.tolist() == [number] * 5 + [0] * 5
        for key in CAMERA:
            expected = [added[e].obs[key][t + 1] for e, t in zip(batch.episode, batch.step, strict=True)]
            assert np.array_equal(batch.next_obs[key], expected)


def test_one_shard_is_drawn_from_by_priority_with_its_true_weights():
    replay = buffer(20, Mirrored, priority=Prioritized(alpha=1, eps=0, normalize="buffer"))
    priorities = np.array([1.0, 2, 5, 8])
    replay.add(episode(4), priorities)
    batch = next(replay.batches(2000, 0.5, on_device=True))
    assert_follows(batch.obs, priorities)
    weights = (4 * priorities / 16) ** -0.5
    assert np.allclose(batch.weight * batch.weight_scale, weights[batch.step]) and batch.weight.max() == 1


def test_what_is_saved_is_the_same_with_a_mirror_and_without(tmp_path):
    files = []
    for kind in (ReplayBuffer, MirroredApart):
        replay = buffer(40, kind, IMAGE, priority=Prioritized())
        for number in range(5):
            replay.add(sampled(IMAGE, 10, number))
            replay.update_priorities(replay.sample(4).key, np.arange(4))
        replay.save(tmp_path / kind.__name__)
        segments = filter(zipfile.is_zipfile, sorted((tmp_path / kind.__name__).glob("*/*")))
        parts = [part for path in segments for part in zipfile.ZipFile(path).infolist()]
        files.append([(part.filename, part.CRC) for part in parts if part.filename.endswith(".npy")])
    assert files[0] and files[0] == files[1]
    moved = MirroredApart.load(tmp_path / "ReplayBuffer")
    held = content(replay)
    batch = moved.sample(50)
    assert [held[start][0] for start in zip(batch.episode, batch.step, strict=True)] == batch.obs.tolist()


def test_the_twin_agrees_on_a_gpu(tmp_path):
    options = replace(NAMED["everything"], stack=3, compress="auto", capacity=90, sequences=(4, 2, 2))
    with fake_cuda():
        assert Exercise(options, MirroredOnGpu, 0, tmp_path).run(25).rows_checked > 30


def test_no_add_draw_or_save_waits_for_the_gpu(tmp_path):
    with fake_cuda() as gpu, gpu.no_waits():
        replay = buffer(30, MirroredOnGpu, CAMERA, demo_share=0.5, sequences=SequenceSpec(4, 2))
        streams = [replay.batches(8, on_device=True, **how) for how in ({}, {"length": 1}, {"sequences": True})]
        for number in range(6):
            replay.add(sampled(CAMERA, 9, number), demo=number == 3)
            assert all(next(batches).obs["image"].is_cuda for batches in streams)
        replay.save(tmp_path)


def test_a_gpu_with_no_room_is_named(monkeypatch):
    def empty(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(RunError, match=r"cuda has no room for 4.* MB.*replay.capacity"):
        TorchDevice("cuda").table(1000, 1000, np.dtype(np.int32))


class Counting(TorchDevice):
    allocated = 0

    def table(self, rows, width, dtype):
        Counting.allocated += rows * width * dtype.itemsize
        return super().table(rows, width, dtype)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("goals", [False, True])
def test_the_plan_counts_what_the_mirror_allocates(device, goals, monkeypatch):
    monkeypatch.setattr(Counting, "allocated", 0)
    monkeypatch.setattr(Mirrored, "device_kind", Counting)
    monkeypatch.setattr(Mirrored, "device", device)
    stacks = spaces.Box(0, 1, (4, 32, 32))
    space = spaces.Dict(image=stacks, state=VECTOR, achieved_goal=IMAGE, desired_goal=IMAGE)
    options = {"frame_stack": 4, "storage": {"image": "uint8"}, "hindsight": Hindsight(at_goal) if goals else None}
    with fake_cuda():
        apart = buffer(1000, Mirrored, space, **options).plan
    beside = replace(apart, device=device)
    on_host = beside.bytes - apart.bytes
    frames = 1000 * 1024 * (2 if goals else 3)
    assert Counting.allocated == on_host + beside.device_bytes
    assert (on_host, beside.device_bytes) == ((frames, 0) if device == "cpu" else (0, frames + 1000 * 400))


def test_a_mirror_that_does_not_fit_is_refused():
    plan = BufferPlan(Spec.of(IMAGE, ACTION), None, 2_000_000, 2)
    plan.check_memory(10**9)
    with pytest.raises(ValueError, match=r"needs 2\.2 GB.*replay.on_learner=false.*add learners"):
        replace(plan, device="cpu").check_memory(10**9, "replay.")
    on_gpu = replace(plan, device="cuda")
    on_gpu.check_memory(10**9)
    on_gpu.check_device_memory(1.1e9)
    on_gpu.with_demos(100_000, 0).check_device_memory(1.1e9)  # two learners keep them on the host
    with pytest.raises(ValueError, match=r"GPU, for 1,000,000 observations and 100,000 of demonstrations"):
        replace(on_gpu, capacity=1_000_000, shards=1).with_demos(100_000, 0).check_device_memory(1.1e9)
