"""ShardedReplay, on a real Ray."""

import itertools
import os
import signal
import time

import numpy as np
import pytest
import ray
from gymnasium import spaces
from ray._private.internal_api import memory_summary

from distreplay import Hindsight, Prioritized, ReplayBuffer, ShardedReplay
from distreplay.errors import RunError
from distreplay.replay.storage.shard import Shard, Stamp
from distreplay.runtime.ray.local_cluster import LocalCluster
from tests.replay.exercise import Exercise
from tests.replay.helpers import GOALS, PLAIN, assert_follows, buffer, content, episode, fill_unevenly, goal_episode
from tests.replay.test_against_twin import NAMED
from tests.replay.test_saving import wrapped


@pytest.fixture(scope="module", autouse=True)
def small_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.getcwd())
        cluster = LocalCluster(2, object_store_bytes=100_000_000)
        yield
        cluster.close()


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
            replay.client.turn = 2
            replay.add(episode(1, first=11), [100])
            replay.flush()

        ray.get(add_elsewhere.remote(replay))
        assert batches.staleness <= 256
        later = list(itertools.islice(batches, batches.staleness, batches.staleness + 50))
        assert_follows([batch.obs for batch in later], [90] + [1] * 10 + [100])

        for batch in later:
            replay.update_priorities(batch.key, 1.0 * (batch.obs[:, 0] == 3))
        assert all((batch.obs == 3).all() for batch in itertools.islice(batches, batches.staleness, 400))


def test_everything_at_once_agrees_with_the_twin(tmp_path):
    class WithoutReloads(Exercise):  # each would start four actors
        def reload(self):
            pass

    assert WithoutReloads(NAMED["everything"], ShardedReplay, 1, tmp_path).run(120).relabelled > 100


def test_each_kind_opens_what_the_other_saved(tmp_path):
    with wrapped(4, kind=ShardedReplay) as replay:
        replay.save(tmp_path / "four")
        held = content(replay)
    alone = ReplayBuffer.load(tmp_path / "four")
    assert content(alone) == held
    alone.save(tmp_path / "one")
    for source in ("four", "one"):
        with ShardedReplay.load(tmp_path / source, shards=3) as three:
            assert content(three) == held
            three.update_priorities(three.keys(), np.zeros(len(held)))  # its arrays came through Ray read-only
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
        handle, rows = replay.client.handles[0], replay.encode(episode(3))
        for stamp in (Stamp(7, 1, 0), Stamp(7, 0, 0), Stamp(7, 1, 0), Stamp(7, 2, 2), Stamp(7, 0, 0), Stamp(8, 0, 0)):
            handle.call(Shard.push, rows, {}, stamp)
        assert len(replay) == 12 and replay.stats()["repeated_pushes"] == 2
        os.kill(handle.call("locate").result()["pid"], signal.SIGKILL)
        with pytest.raises(RunError):
            replay.sample(1)
    with pytest.raises(ValueError, match="closed"):
        len(replay)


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
