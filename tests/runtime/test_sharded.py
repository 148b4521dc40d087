"""ShardedReplay, on a real Ray."""

import contextlib
import copy
import itertools
import os
import signal
import time

import numpy as np
import psutil
import pytest
import ray
from gymnasium import spaces
from ray._private.internal_api import memory_summary

from distreplay import Hindsight, Prioritized, ReplayBuffer, ShardedReplay
from distreplay.core.errors import RunError
from distreplay.replay.routing import shard_router
from distreplay.replay.routing.outbox import MAX_PUSHES
from distreplay.replay.routing.prefetch import Starved
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.repeats import PushId
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ray.small_arrays import inline_small_arrays
from tests.support.buffers import GOALS, PLAIN, assert_follows, buffer, content, episode, fill_unevenly, goal_episode
from tests.support.exercise import NAMED, Exercise
from tests.support.saved_buffers import wrapped

pytestmark = pytest.mark.usefixtures("ray_session")


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_sample_and_batches_follow_the_priorities_over_uneven_shards(shards):
    with buffer(400, ShardedReplay, priority=Prioritized(0.6, eps=0), shards=shards) as replay:
        weights = fill_unevenly(replay, 0.6)
        assert_follows([replay.sample(512).obs for _ in range(50)], weights)
        batches = list(itertools.islice(replay.batches(64, beta=lambda: 0.7), 1200))
    assert_follows([batch.obs for batch in batches], weights)
    assert_follows([batch.obs[:16] for batch in batches], weights)  # so is any part of a batch
    heavy, share = np.array([(batch.obs == 60).sum() for batch in batches]), weights[60] / weights.sum()
    assert heavy.var() == pytest.approx(64 * share * (1 - share), rel=0.2)  # and each batch is a fair sample
    for batch in batches[::100]:
        chance = weights[batch.obs[:, 0].astype(int)] / weights.sum()
        assert np.allclose(batch.probability, chance) and np.allclose(batch.weight, (chance.min() / chance) ** 0.7)


def test_an_empty_shard_blocks_nothing_and_changes_show_within_the_bound():
    with buffer(90, ShardedReplay, priority=PLAIN, shards=3) as replay:
        batches = replay.batches(100)
        assert batches.get(0.1) is None
        replay.add(episode(1), [90])
        replay.add(episode(10, first=1), np.ones(10))
        assert_follows([next(batches).obs for _ in range(50)], [90] + [1] * 10)

        @ray.remote
        def add_elsewhere(replay):
            replay.router.turn = 2
            replay.add(episode(1, first=11), [100])
            replay.flush()

        ray.get(add_elsewhere.remote(replay))
        assert batches.staleness <= 256
        later = list(itertools.islice(batches, batches.staleness, batches.staleness + 50))
        assert_follows([batch.obs for batch in later], [90] + [1] * 10 + [100])

        for batch in later:
            replay.update_priorities(batch.key, 1.0 * (batch.obs[:, 0] == 3))
        assert all((batch.obs == 3).all() for batch in itertools.islice(batches, batches.staleness, 400))


def test_draws_that_save_a_round_of_calls_equal_those_that_always_ask_for_the_masses():
    options = {"priority": PLAIN, "shards": 3, "seed": 5}
    with buffer(900, ShardedReplay, **options) as replay:
        local, other, rng = buffer(900, **options), copy.copy(replay), np.random.default_rng(0)
        for first in range(0, 600, 50):
            for each in (replay, local):
                each.add(episode(50, first), np.ones(50))
        for turn in range(120):
            ours, theirs = replay.sample(32), local.sample(32)
            for name in ("key", "obs", "probability", "weight"):
                assert np.array_equal(getattr(ours, name), getattr(theirs, name))
            # Small changes mostly keep the split, and a large one by another router does not.
            writer, values = (replay, rng.uniform(0.9, 1.1, 32)) if turn % 4 else (other, rng.uniform(0, 20, 32))
            for each in (writer, local):
                each.update_priorities(ours.key, values)
            other.flush()
        assert replay.stats() == local.stats()


def test_small_arrays_arrive_unchanged():
    grid = np.arange(12.0).reshape(3, 4)
    arrays = [grid, grid.T, grid[:, ::2], grid[:0], np.array(True), grid.astype(">i2"), np.ones(2, "u1,f4")]
    sent = {"arrays": arrays, "rest": (np.zeros(10_000), np.array([None]), PushId(1, 2, 3))}
    came = ray.get(ray.put(inline_small_arrays(sent)))
    np.testing.assert_equal(came, sent)
    assert [(array.shape, array.dtype) for array in came["arrays"]] == [(array.shape, array.dtype) for array in arrays]
    assert type(came["rest"][2]) is PushId


def test_everything_at_once_agrees_with_the_twin(tmp_path):
    class WithoutReloads(Exercise):  # each would start four actors
        def reload(self):
            pass

    assert WithoutReloads(NAMED["everything"], ShardedReplay, 1, tmp_path).run(120).relabelled > 100


def test_each_kind_opens_what_the_other_saved(tmp_path):
    with wrapped(4, kind=ShardedReplay) as replay:
        replay.save(tmp_path / "four")
        saved = content(replay)
    alone = ReplayBuffer.load(tmp_path / "four")
    assert content(alone) == saved
    alone.save(tmp_path / "one")
    for source in ("four", "one"):
        with ShardedReplay.load(tmp_path / source, shards=3) as three:
            assert content(three) == saved
            three.update_priorities(three.keys(), np.zeros(len(saved)))  # its arrays came through Ray read-only
            three.add(episode(2, first=-9), [1, 1])
            three.sample(9).obs[:] += 0
            assert three.sample(50).obs.max() < 0


def test_300_mb_pass_through_a_100_mb_object_store():
    made = episode(99)
    made.obs = np.zeros((100, 30_000), np.uint8)
    with buffer(10_000, ShardedReplay, obs=spaces.Box(0, 255, (30_000,), np.uint8)) as replay:
        for _ in range(100):
            replay.add(made)
        replay.flush()
        assert len(replay) == 9900
        for _ in range(50):  # Ray frees objects in the background
            report = memory_summary(ray.get_runtime_context().gcs_address, stats_only=True)
            if "usage 0 MiB" in report:
                break
            time.sleep(0.1)
        assert "usage 0 MiB" in report and "Spilled" not in report


def test_a_repeated_push_is_stored_once_and_a_dead_shard_is_an_error():
    with buffer(100, ShardedReplay, shards=1) as replay:
        handle, rows = replay.router.handles[0], replay.encode(episode(3))
        for push in ((7, 1, 0), (7, 0, 0), (7, 1, 0), (7, 2, 2), (7, 0, 0), (8, 0, 0)):
            handle.call(Shard.push, Block(rows, {}), PushId(*push))
        assert len(replay) == 12 and replay.stats()["repeated_pushes"] == 2
        os.kill(handle.locate().result()["pid"], signal.SIGKILL)
        with pytest.raises(RunError):
            replay.sample(1)
    with pytest.raises(ValueError, match="closed"):
        len(replay)


@contextlib.contextmanager
def frozen(handle):
    process = psutil.Process(handle.locate().result()["pid"])
    process.suspend()
    try:
        while process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def supervised(replay):
    return ReplayBuffer.attach(replay.plan, ShardRouter(replay.router.handles, replay.plan.shards, supervised=True), 0)


def settled(router):
    while router.settle(everything=True):
        pass


def held(replay):
    return sorted(replay.get(replay.keys()).obs[:, 0].tolist())


@pytest.mark.timeout(120)
def test_a_frozen_shard_blocks_no_supervised_router_and_misses_no_push(monkeypatch):
    monkeypatch.setattr(shard_router, "PATIENCE_SECONDS", 0.1)
    with buffer(2000, ShardedReplay, priority=PLAIN) as replay:
        for first, priority in enumerate((3, 7)):
            replay.add(episode(1, first), [priority])
        replay.flush()
        worker, handle = supervised(replay), replay.router.handles[1]
        router, drawn = worker.router, [worker.batches(50, max_staleness=n) for n in (0, 12)]
        while router.max_priorities() != [{"main": 3}, {"main": 7}]:
            pass

        with frozen(handle):
            for first in range(2, 42):
                worker.add(episode(1, first))
            while router.settle(everything=True) > 20:
                pass
            assert router.backlogged and router.settle() == 20 > MAX_PUSHES and len(worker) <= 21
            assert all(batches.get(0.1) is None and batches.starved() is Starved.NO_ANSWER for batches in drawn)

            router.set_shard(1, None)
            assert not router.backlogged
            for first in range(42, 50):
                worker.add(episode(1, first))
            assert all(set(next(batches).obs[:, 0]) <= {*range(0, 42, 2), *range(42, 50)} for batches in drawn)
            while router.settle(everything=True) > 20:
                pass

        router.set_shard(1, handle)
        settled(router)
        assert held(replay) == list(range(50)) and replay.stats()["repeated_pushes"] == MAX_PUSHES
        assert sorted(replay.get_priorities(replay.keys())) == [3] + [7] * 49  # the silent shard's maximum counted
        for batches in drawn:
            later = itertools.islice(batches, batches.staleness, batches.staleness + 50)
            assert_follows([batch.obs for batch in later], [3] + [7] * 49)


@pytest.mark.timeout(120)
def test_a_slow_shard_keeps_its_share_of_every_draw():
    with buffer(100, ShardedReplay, priority=PLAIN) as replay:
        replay.add(episode(1), [1])
        replay.add(episode(1, first=1), [3])
        replay.flush()
        batches, drawn = supervised(replay).batches(400, max_staleness=0), []
        for _ in range(3):
            with frozen(replay.router.handles[1]):
                assert batches.get(0.05) is None and batches.get(0.05) is None
            drawn.append(next(batches))
        assert_follows([batch.obs for batch in drawn], [1, 3])

        ahead = supervised(replay).batches(400, max_staleness=6)
        drawn.append(next(ahead))
        with frozen(replay.router.handles[1]):
            drawn += iter(lambda: ahead.get(0.2), None)
            assert ahead.get(1.2) is None and ahead.starved() is Starved.NO_ANSWER
        drawn += itertools.islice(ahead, 4)
        assert_follows([batch.obs for batch in drawn], [1, 3])
        assert replay.stats()["drawn"] == 400 * (len(drawn) + 2)  # two bundles are in flight, and none was dropped


@pytest.mark.timeout(120)
def test_pushes_wait_for_the_replacement_of_the_only_shard(monkeypatch):
    monkeypatch.setattr(shard_router, "MAX_HELD_PUSHES", 40)
    with buffer(200, ShardedReplay, shards=1) as old, buffer(200, ShardedReplay, shards=1) as new:
        worker, count = supervised(old), 1
        with frozen(old.router.handles[0]):
            worker.add(episode(1))
            worker.router.set_shard(0, None)
            while not worker.router.backlogged:
                worker.add(episode(1, count))
                count += 1
            assert count == worker.router.settle(everything=True) == 41
            batches = worker.batches(4)
            assert batches.get(0) is None and batches.starved() is Starved.NO_ANSWER
            worker.router.set_shard(0, new.router.handles[0])
            settled(worker.router)
        assert held(new) == list(range(41)) and not worker.router.backlogged and len(next(batches)) == 4


class Rebuilt:
    """Like an env that pickles as its constructor's arguments."""

    bonus = 0.0

    def __reduce__(self):
        return Rebuilt, ()

    def compute_reward(self, achieved, desired, info):
        return np.full(len(achieved), self.bonus)


def test_a_reward_function_that_changes_on_the_way_is_refused():
    env = Rebuilt()
    env.bonus = 3.0
    with buffer(100, ShardedReplay, GOALS, hindsight=Hindsight(env.compute_reward), shards=1) as replay:
        with pytest.raises(ValueError, match="3 here but 0 on a shard"):
            replay.add(goal_episode([0, 1], 5, reward=[3.0]))
        assert not len(replay)
