"""A refused call changes nothing: a buffer that met refusals stays equal to a twin that met none."""

import inspect
import pickle

import numpy as np
import pytest

from distreplay import ReplayBuffer, SequenceSpec, ShardedReplay
from distreplay.replay.storage.drawing import DrawRequest
from distreplay.replay.storage.priority import MAX_PENDING
from tests.support.buffers import PLAIN, buffer, episode
from tests.support.refusals import OPTIONS, check_refusals, plain, refusals, whole_state, window_lengths

CANNOT_REFUSE = {"attach", "close", "episodes", "episodes_aside", "flush", "keys", "new_episode_id", "state", "stats"}


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_refused_call_changes_nothing(name, shards, tmp_path):
    check_refusals(name, ReplayBuffer, shards, tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"length": 2, "stride": 3}, "never be trained on"), ({"length": 2, "state": "h"}, "Declare it with extra")],
)
def test_sequences_that_cannot_be_drawn_rightly_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        buffer(sequences=SequenceSpec(**options))


def test_every_method_that_can_refuse_is_tried(tmp_path):
    methods = {name for name, _ in inspect.getmembers(ShardedReplay, callable) if not name.startswith("_")}
    assert methods == {*refusals(buffer(), tmp_path), *CANNOT_REFUSE}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_draw_from_a_buffer_that_is_empty_or_all_zero_changes_nothing(shards, tmp_path):
    replay = buffer(priority=PLAIN, shards=shards)
    for _ in range(2):
        before = whole_state(replay, tmp_path)
        for draw in (replay.sample, replay.sample_episodes, lambda size: replay.sample_windows(size, 2)):
            with pytest.raises(ValueError):
                draw(1)
            assert whole_state(replay, tmp_path) == before
        replay.add(episode(5), np.zeros(5))


def test_a_batch_whose_beta_was_refused_comes_next():
    replay = buffer(priority=PLAIN)
    replay.add(episode(50), np.arange(50))
    expected = pickle.loads(pickle.dumps(replay)).batches(8, 0.5)
    batches = replay.batches(8, iter([7, 0.5, 0.5]).__next__)
    with pytest.raises(ValueError, match="beta must be at most 1"):
        next(batches)
    assert [plain(next(batches)) for _ in range(2)] == [plain(next(expected)) for _ in range(2)]


def test_a_refusal_does_not_take_back_what_another_router_did_meanwhile():
    replay = buffer(priority=PLAIN)
    replay.add(episode(50))
    shard = replay.router.handles[0].target
    for meanwhile in (lambda: replay.sample(3), lambda: replay.add(episode(5))):
        shard.draw(DrawRequest("main", 2), 4, attempt=1)
        meanwhile()
        before = plain(shard.snapshot())
        shard.undo(1)
        assert plain(shard.snapshot()) == before


@pytest.mark.parametrize("change", ["update", "add"])
def test_the_tree_of_a_length_is_kept_only_while_it_is_drawn(change):
    replay = buffer(10_000, priority=PLAIN)
    replay.add(episode(100))
    shard, keys = replay.router.handles[0].target, replay.keys()[:10]
    replay.sample_windows(1, 50)
    replay.sample_windows(1, 2)
    tree = shard.store.priorities["main"].tree(2)
    for i in range(MAX_PENDING + 1):
        replay.update_priorities(keys, np.full(10, i)) if change == "update" else replay.add(episode(1))
        if i % 100 == 0:
            replay.sample_windows(1, 2)
    assert window_lengths(shard)["main"] == [2] and shard.store.priorities["main"].tree(2) is tree
    priorities = replay.get_priorities(replay.keys()[:100])
    windows = np.lib.stride_tricks.sliding_window_view(priorities, 50)
    weights = 0.9 * windows.max(1) + 0.1 * windows.mean(1)
    batch = replay.sample_windows(100, 50)
    assert np.allclose(batch.probability, weights[batch.step] / weights.sum())
