import numpy as np
import pytest

from distreplay import Prioritized
from distreplay.replay.storage.powers import raise_to
from distreplay.replay.storage.tree import SumTree
from distreplay.runtime.driver.rate_limit import RateLimit
from tests.support.buffers import PLAIN, assert_follows, buffer, episode, fill_unevenly


@pytest.mark.parametrize("size", [1, 15, 16, 17, 256, 257, 5000])
def test_tree_agrees_with_a_running_sum(size):
    rng, tree, plain = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(30):
        slots = rng.integers(size, size=40)
        weights = rng.integers(0, 9, 40).astype(float) * (rng.random(40) < 0.6)
        tree.set(slots, weights)
        plain[slots] = weights
        assert tree.total == plain.sum()
        assert tree.min_weight() == plain[plain > 0].min(initial=np.inf)
        if plain.any():
            fractions = rng.random(100)
            assert (tree.find(fractions) == np.searchsorted(plain.cumsum(), fractions * plain.sum(), "right")).all()
            assert tree.find(np.array([0.0, 1.0])).tolist() == np.flatnonzero(plain)[[0, -1]].tolist()


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_draws_follow_the_priorities_over_uneven_shards(shards):
    replay = buffer(400, priority=Prioritized(0.6, eps=0), shards=shards)
    weights = fill_unevenly(replay, 0.6)
    assert_follows([replay.sample(256).obs for _ in range(100)], weights)
    assert_follows([replay.sample(256, uniform=True).obs for _ in range(30)], np.ones(len(weights)))


def test_a_huge_priority_leaves_no_trace():
    replay = buffer(priority=PLAIN)
    replay.add(episode(4), np.ones(4))
    key = replay.keys()[:1]
    replay.update_priorities(key, [1e17])
    replay.update_priorities(key, [1])
    batch = replay.sample(4000)
    assert (batch.probability == 0.25).all()
    assert_follows(batch.obs, [1, 1, 1, 1])


def test_an_update_for_an_overwritten_step_is_dropped_and_counted():
    replay = buffer(2, priority=PLAIN)
    replay.add(episode(1), [1])
    old = replay.sample(1).key
    replay.add(episode(1, first=5), [3])
    replay.update_priorities(old, [99])
    assert replay.get_priorities(replay.keys()).tolist() == [3]
    assert replay.stats()["stale_updates"] == 1
    with pytest.raises(ValueError, match="evicted"):
        replay.get(old)


@pytest.mark.parametrize("shards", [1, 3])
def test_the_maximum_for_new_steps_can_fall(shards):
    replay = buffer(priority=PLAIN, shards=shards)
    replay.add(episode(1))
    assert replay.get_priorities(replay.keys()).tolist() == [1]
    replay.update_priorities(replay.keys(), [100])
    replay.add(episode(1), [2])
    replay.update_priorities(replay.keys()[:1], [1])
    replay.add(episode(1))
    assert replay.get_priorities(replay.keys()).tolist() == [1, 2, 2]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 1e305])
def test_a_bad_priority_changes_nothing(bad):
    replay = buffer(priority=PLAIN, shards=2)
    replay.add(episode(1), [1])
    replay.add(episode(1), [2])
    with pytest.raises(ValueError, match="priorities must be"):
        replay.update_priorities(replay.keys(), [5, bad])
    with pytest.raises(ValueError, match="priorities must be"):
        replay.add(episode(2), [5, bad])
    assert replay.get_priorities(replay.keys()).tolist() == [1, 2]


def test_zero_priorities_are_never_drawn():
    replay = buffer(priority=PLAIN)
    replay.add(episode(4), [0, 1, 3, 0])
    batch = replay.sample(2000, beta=1)
    assert set(zip(batch.step.tolist(), batch.weight.tolist(), strict=True)) == {(1, 1), (2, np.float32(1 / 3))}


def test_the_last_of_a_repeated_key_holds():
    replay = buffer(priority=PLAIN)
    replay.add(episode(2), [1, 1])
    replay.update_priorities(replay.keys()[[0, 0]], [5, 3])
    assert replay.stats()["mass"] == 4


def test_eps_is_added_and_alpha_applied_once():
    replay = buffer(priority=Prioritized(alpha=0.5, eps=1))
    replay.add(episode(2), [3, 0])
    replay.update_priorities(replay.keys()[1:], [8])
    assert replay.get(replay.keys()).probability.tolist() == pytest.approx([2 / 5, 3 / 5])


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_can_be_divided_by_the_largest_in_the_buffer(shards):
    replay = buffer(priority=Prioritized(1, 0, "buffer"), shards=shards)
    replay.add(episode(2), [1e-9, 0])
    replay.add(episode(1), [4])
    assert replay.sample(8, beta=0.5).weight == pytest.approx((1e-9 / 4) ** 0.5)


def test_a_second_priority_has_its_own_tree():
    replay = buffer(priority=PLAIN, further_priorities={"advantage": PLAIN})
    replay.add(episode(2), {"main": [1, 0], "advantage": [0, 1]})
    assert not replay.sample(20).step.any() and replay.sample(20, by="advantage").step.all()
    replay.update_priorities(replay.keys(), [1, 0], by="advantage")
    assert not replay.sample(20, by="advantage").step.any()
    assert replay.get_priorities(replay.keys()).tolist() == [1, 0]


def test_windows_and_episodes_are_drawn_by_their_mixed_priority():
    replay = buffer(priority=PLAIN, shards=2)
    for first, priorities in ((0, [1, 9, 2]), (3, [4, 4]), (5, [2])):
        replay.add(episode(len(priorities), first), priorities)
    assert_follows(replay.sample_windows(9000, 2).obs[:, 0], [8.6, 8.65, 0, 4])
    assert_follows([replay.sample_episodes(1).obs[0, 0] for _ in range(1500)], [8.5, 0, 0, 4, 0, 2])


def test_episodes_are_drawn_without_repeats_each_by_its_priority_among_those_left():
    replay, weights = buffer(priority=PLAIN, shards=2), np.array([5.0, 1, 3, 2])
    for first in range(4):
        replay.add(episode(1, first), [1])
        replay.sample_episodes(1)  # so that the index of episodes has to follow every change
    keys = replay.keys()
    replay.update_priorities(keys, weights[replay.get(keys).obs[:, 0].astype(int)])
    pairs = [replay.sample_episodes(2).obs[:, 0, 0] @ [4, 1] for _ in range(1500)]
    expected = weights[:, None] * weights / (weights.sum() - weights[:, None]) * (1 - np.eye(4))
    assert_follows(pairs, expected.ravel())


def test_priorities_solve_the_blind_cliffwalk_in_far_fewer_updates():
    def updates_needed(n, priority):
        replay = buffer(2 ** (n + 2), priority=priority, gamma=1 - 1 / n)
        for code in range(2**n):  # the right action is 1
            actions = [code >> i & 1 for i in range(n)]
            steps = actions.index(0) + 1 if 0 in actions else n
            made = episode(steps, reward=np.eye(steps)[-1] * all(actions), terminated=True)
            made.action = actions[:steps]
            replay.add(made)
        q, truth = np.zeros((n + 1, 2)), (1 - 1 / n) ** np.arange(n)[::-1]
        for count in range(100_000):
            if np.sum((q[:n, 1] - truth) ** 2) / (2 * n) < 1e-3:
                return count
            row = replay.sample(1)
            state, action = int(row.obs[0, 0]), row.action[0]
            error = row.reward[0] + row.discount[0] * q[int(row.next_obs[0, 0])].max() - q[state, action]
            q[state, action] += error / 4
            if priority:
                replay.update_priorities(row.key, [abs(error)])

    assert updates_needed(9, Prioritized(1, 1e-3)) * 3 < updates_needed(9, None)


@pytest.mark.parametrize("ratio", [0.01, 0.3, 1, 7.5])
def test_one_side_of_the_rate_limit_can_always_go_on(ratio):
    limit = RateLimit(ratio, min_size=10, slack=1)
    steps = updates = 0
    while steps < 5000:
        if limit.may_collect(steps, updates):
            steps += 333  # far more than the slack
        else:
            assert limit.updates_allowed(steps, updates) >= 1
            updates += limit.updates_allowed(steps, updates)
    assert updates + limit.updates_allowed(steps, updates) == int((steps - 10) * ratio)


@pytest.mark.parametrize("power", [0.0, 0.001, 0.6, 0.999, 1.0, 1.05])
@pytest.mark.parametrize("least", [-299, -320])
def test_the_vectorised_power_agrees_with_numpys(power, least):
    rng = np.random.default_rng(0)
    values = np.concatenate([10 ** rng.uniform(least, 280, 5000), rng.lognormal(size=5000), [0, 0.5**0.5, 1, 2]])
    expected = np.where(values > 0, values**power, 0)
    raise_to(values, power)
    np.testing.assert_allclose(values, expected, rtol=2e-13)


@pytest.mark.parametrize("size", [5, 16, 300, 5000])
def test_rounding_never_leads_to_a_leaf_of_weight_zero(size):
    """The fractions lie at and beside the edges between leaves, whose weights differ by many orders."""
    rng = np.random.default_rng(size)
    for spread in (0.1, 5, 40):
        weights = rng.lognormal(sigma=spread, size=size) * (rng.random(size) < 0.3)
        weights[rng.integers(size)] = 1
        tree = SumTree(size)
        tree.set(np.arange(size), weights)
        ends = weights.cumsum() / weights.sum()
        fractions = np.concatenate([[0, 1], ends, np.nextafter(ends, 0), np.nextafter(ends, 1)]).clip(0, 1)
        found = tree.find(fractions)
        assert (weights[found] > 0).all()
        starts = ends - weights / weights.sum()
        assert (starts[found] - 1e-12 <= fractions).all() and (fractions <= ends[found] + 1e-12).all()
