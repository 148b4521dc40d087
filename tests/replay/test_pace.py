"""How far `batches` fetches ahead: changes show in time whenever they come, and calls are few."""

import itertools

import numpy as np
import pytest

from distreplay import ReplayBuffer
from distreplay.core.rpc import LocalHandle
from distreplay.replay.routing import prefetch
from distreplay.replay.routing.shard_router import ShardRouter
from tests.support.buffers import PLAIN, buffer, episode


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
