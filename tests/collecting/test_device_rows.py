"""A simulator's observations reach the shard beside the learner on their device, which is a fake GPU."""

from collections import Counter

import numpy as np
import pytest

from distreplay.collecting.messages import Lease
from distreplay.learning.shard_device import TorchDevice
from tests.support.fake_cuda import FakeGpu, fake_cuda
from tests.support.runs import summary, train
from tests.support.simulators import setup_of, stand_ins
from tests.support.workers import first_snapshot, local_worker

ENVS = 3
GPU = f"workers.device=cuda workers.envs={ENVS} replay.capacity=90 replay.min_size=10 workers.piece_steps=6"
SLIDE = "env.id=maniskill:Slide-v1"
CAMERA = f"{SLIDE} env.kwargs.obs_mode=rgb replay.compress=lz4"
CART = "env.id=isaaclab:Isaac-Cartpole-Direct-v0 env.action_bounds=[-1,1]"
COUNTER = "env.id=tests.support.envs.vector:OnDevice env.vector=true env.kwargs.device=cuda"


@pytest.fixture(autouse=True)
def gpu():
    with stand_ins(), fake_cuda() as gpu:
        yield gpu


class Beside:
    """A worker with its own shard. `uploaded` counts the rows that the shard's tables got from the host."""

    def __init__(self, overrides):
        self.setup = setup_of(f"{GPU} {overrides}")
        self.uploaded = 0
        device = TorchDevice("cuda")
        write = device.write

        def counted(table, start, values):
            self.uploaded += len(values)
            write(table, start, values)

        device.write = counted
        self.worker, self.replay = local_worker(self.setup, device, own_shard=0)
        self.shard = self.replay.router.handles[0].target
        self._snapshot = first_snapshot(self.setup)

    def collect(self, steps):
        if error := self.worker.collect(Lease(steps, 0, 60), self._snapshot).error:
            raise error
        self._snapshot = None

    def assert_tables_equal_the_store(self):
        mirror = self.shard._drawer.mirror
        mirror._catch_up()
        store = self.shard.store
        slots = np.arange(store.tail, store.head) % len(store.rows)
        for field in mirror.fields:
            on_host = [mirror._values(field, slot, slot + 1)[0] for slot in slots]
            assert (mirror._tables[field.name].cpu().numpy()[slots] == on_host).all()


@pytest.mark.parametrize(
    ("overrides", "from_host"),
    [
        (f"{SLIDE} replay.n_step=3", False),
        (CAMERA, False),
        (CART, False),
        (f"{COUNTER} env.kwargs.faults=[[4,3e38],[6,3e38]]", False),
        (f"{CART} replay.storage.critic=float16", True),
        (f"{SLIDE} env.frame_stack=2", True),
        (f"{SLIDE} env.action_repeat=2", True),
        (f"{COUNTER} env.kwargs.dtype=float64", True),
    ],
)
def test_the_tables_get_what_the_store_has_and_from_the_host_only_what_was_changed_there(overrides, from_host):
    beside = Beside(overrides)
    for steps in (30, 1, 60, 11):  # the recorder's rings grow, and the store's wraps around
        beside.collect(steps)
        beside.assert_tables_equal_the_store()
    assert beside.shard.store.tail > 0
    assert bool(beside.uploaded) == from_host


def test_rows_from_others_and_a_push_that_was_held_back_come_from_the_host(monkeypatch):
    beside = Beside(SLIDE)
    beside.collect(20)
    others = beside.shard.read(0, beside.shard.store.head, 10**6)
    others.rows["episode"] += 1000
    others.rows["obs/obs"] += 0.5
    beside.shard.push(others)
    beside.collect(20)
    beside.assert_tables_equal_the_store()
    assert beside.uploaded == len(others.rows)

    held = []
    beside.shard.push(others)
    with monkeypatch.context() as patch:
        patch.setattr(beside.shard, "push", held.append)
        beside.collect(20)
    for block in held:
        beside.shard.push(block)
    beside.assert_tables_equal_the_store()
    assert beside.uploaded == 2 * len(others.rows) + sum(len(block.rows) for block in held)


def test_a_step_waits_once_for_all_that_the_env_gave(gpu, monkeypatch):
    options = "workers.random_steps=0 env.kwargs.ignore_terminations=true env.max_episode_steps=50"
    beside = Beside(f"{CAMERA} {options}")
    beside.collect(ENVS)
    gpu.waits.clear()
    beside.collect(10 * ENVS)
    waits = Counter(wait.rpartition("/")[2].partition(":")[0] for wait in gpu.waits)
    assert waits == {"values.py": 10, "native.py": 10, "tensors.py": 10}  # actions down and up again, and the results

    uploads = Counter()
    copy = FakeGpu._copy

    def noted(gpu, target, source, non_blocking=False):
        if target.is_cuda:
            uploads[tuple(source.shape)] += 1
        return copy(gpu, target, source, non_blocking)

    monkeypatch.setattr(FakeGpu, "_copy", noted)
    beside.collect(10 * ENVS)
    assert uploads.pop((ENVS, 1)) == uploads.pop((2, ENVS)) == 10  # the actions, and where their rows go
    assert beside.shard.store.head and all(len(shape) == 1 for shape in uploads)


def test_a_run_learns_from_observations_that_never_came_from_the_host(tmp_path, monkeypatch):
    monkeypatch.delattr(TorchDevice, "write")
    beside = "replay.on_learner=true workers.on_learner=true learner.slack=2 learner.precision=float32"
    assert train(tmp_path, f"{SLIDE} {GPU} {beside} run.env_steps=42 eval.every_steps=1000") == 0
    assert summary(tmp_path)["updates"] == 8
