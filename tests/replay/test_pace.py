"""How far `batches` fetches ahead: changes show in time whenever they come, and calls are few."""

import itertools

import numpy as np
import pytest

from distreplay import ReplayBuffer
from distreplay.core.rpc import LocalHandle
from distreplay.replay.routing import prefetch
from distreplay.replay.routing.shard_router import ShardRouter
from tests.support.buffers import PLAIN, assert_follows, buffer, episode


class FarHandle(LocalHandle):
    """It counts as remote, and answers at once. So a change that comes after a request always misses it."""

    remote = True
    calls = 0

    def call(self, method, /, *args):
        self.calls += 1
        return super().call(method, *args)


def two_users():
    """A buffer with one step on each of two shards, of which only the first is drawn, and a far user of it."""
    near = buffer(priority=PLAIN, shards=2)
    near.add(episode(1), [1])
    near.add(episode(1, first=1), [0])
    handles = [FarHandle(handle.target) for handle in near.router.handles]
    return near, ReplayBuffer.attach(near.plan, ShardRouter(handles, 2), seed=0)


@pytest.mark.parametrize("by_drawer", [True, False])
@pytest.mark.parametrize("bundle_bytes", [1, 500, 10**9])
@pytest.mark.parametrize("max_staleness", [0, 1, 2, 3, 4, 5, 6, 7, 9, 12, 14, 25])
def test_a_move_of_all_mass_to_another_shard_shows_in_time(max_staleness, bundle_bytes, by_drawer, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_BUNDLE_BYTES", bundle_bytes)
    worst = 0
    for before in range(1, 12):
        near, far = two_users()
        batches = far.batches(3, max_staleness=max_staleness)
        assert all((batch.obs == 0).all() for batch in itertools.islice(batches, before))
        (far if by_drawer else near).update_priorities(near.keys(), np.array([0.0, 1.0]))
        is_stale = [(batch.obs == 0).any() for batch in itertools.islice(batches, max_staleness + 20)]
        worst = max(worst, max(np.flatnonzero(is_stale) + 1, default=0))
    assert worst <= batches.staleness <= max_staleness


def test_an_add_shows_in_time_though_the_old_steps_are_still_drawn():
    for max_staleness, before in itertools.product((3, 4, 5, 12, 14, 25), range(1, 12)):
        near, far = two_users()
        batches = far.batches(3, max_staleness=max_staleness)
        list(itertools.islice(batches, before))
        near.router.turn = 1
        near.add(episode(1, first=2), [1e30])
        later = itertools.islice(batches, batches.staleness, batches.staleness + 20)
        assert all((batch.obs == 2).all() and np.allclose(batch.probability, 1) for batch in later)


def test_a_shard_gets_a_call_for_every_hundred_batches():
    _, far = two_users()
    batches = far.batches(3)
    for batch in itertools.islice(batches, 1000):
        far.update_priorities(batch.key, np.ones(3))
    assert all(handle.calls <= 12 for handle in far.router.handles)


def many_shards(**options):
    """Step i of six is alone in shard i, with a priority of 1."""
    near = buffer(priority=PLAIN, shards=6, seed=0, **options)
    for shard in range(6):
        near.add(episode(1, first=shard), [1])
    handles = [FarHandle(handle.target) for handle in near.router.handles]
    return near, ReplayBuffer.attach(near.plan, ShardRouter(handles, 6), seed=0)


def test_each_of_many_shards_gets_a_call_for_every_two_hundred_batches():
    _, far = many_shards()
    list(itertools.islice(far.batches(3), 2000))
    assert all(handle.calls <= 11 for handle in far.router.handles)


@pytest.mark.parametrize("by_drawer", [True, False])
@pytest.mark.parametrize("old", [[1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0], [9, 1, 1, 1, 1, 1e-3]])
@pytest.mark.parametrize("new", [[2, 1, 1, 1, 1, 0], [0, 0, 0, 0, 0, 1]])
def test_new_masses_of_many_shards_show_in_time(old, new, by_drawer):
    chances = np.divide(new, sum(new))
    for before in (1, 27, 28, 29, 30, 31, 32, 33, 34):
        near, far = many_shards()
        near.update_priorities(near.keys(), old)
        batches = far.batches(20, max_staleness=32)
        list(itertools.islice(batches, before))
        (far if by_drawer else near).update_priorities(near.keys(), new)
        assert batches.staleness <= 32
        for batch in itertools.islice(batches, 32, 64):
            np.testing.assert_allclose(batch.probability, chances[batch.obs[:, 0].astype(int)])
            assert batch.probability.all()


def test_many_shards_that_are_empty_give_batches_once_one_has_a_step():
    near, far = many_shards()
    near.update_priorities(near.keys(), np.zeros(6))
    batches = far.batches(3)
    assert batches.get(0) is None
    near.add(episode(1, first=6), [1])
    assert (next(batches).obs == 6).all()


@pytest.mark.parametrize("demo_share", [0, 0.25])
def test_a_bundle_that_was_split_by_old_masses_is_a_draw_by_the_new_ones(demo_share):
    near, far = many_shards(demo_share=demo_share)
    priorities = np.array([1, 2, 3, 0, 1, 2.0])
    keys = near.keys()
    if demo_share:
        near.add(episode(2, first=6), [1, 3], demo=True)
        helped = episode(2, first=8, info={"is_intervention": np.ones(2, bool)})
        near.add(helped, [2, 2])
    own_rows = round(8 * (1 - demo_share))
    drawn = []
    for _ in range(60):
        near.update_priorities(keys, np.ones(6))
        batches = far.batches(8, max_staleness=32)
        list(itertools.islice(batches, 2))
        near.update_priorities(keys, priorities)
        later = list(itertools.islice(batches, 26, 40))  # from the first of the second bundle on
        drawn += [batch.obs[:, 0] for batch in later]
        batches.close()
    drawn = np.array(drawn)
    assert_follows(drawn[:, :own_rows], priorities)
    assert_follows(drawn[:, 0], priorities)
    if demo_share:
        assert_follows(drawn[:, own_rows:] - 6, [1, 3, 2, 2])
