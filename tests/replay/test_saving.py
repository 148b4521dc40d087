import copy
import errno
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import Hindsight, ReplayBuffer
from distreplay.core.errors import ActorLost
from distreplay.core.rpc import Answered
from distreplay.replay.io import saving
from distreplay.replay.journal import log
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.journal.segment import SegmentName
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.repeats import PushId
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.unsaved import SaveRequest
from tests.support.buffers import GOALS, PLAIN, at_goal, buffer, content, episode, goal_episode
from tests.support.saved_buffers import wrapped


def size_of(folder, pattern):
    return {path.name: path.stat().st_size for path in (folder / "chunks").glob(pattern)}


@pytest.mark.parametrize("shards", [1, 3, 4, 9])
def test_full_shards_load_into_any_number(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 500)  # so that episodes straddle chunks
    replay = wrapped()
    replay.save(tmp_path / "dé jà")
    loaded = ReplayBuffer.load(tmp_path / "dé jà", shards=shards)
    assert content(loaded) == content(replay)
    loaded.update_priorities(replay.keys(), np.ones(len(replay)))
    assert loaded.stats()["stale_updates"] == len(replay) and content(loaded) == content(replay)
    for i in range(90):
        loaded.add(episode(9, -1000 - 20 * i))
    assert loaded.stats()["rows"] == 400 and loaded.sample(500).obs.max() < 0


def test_stacks_stay_whole_when_a_cut_episode_is_repacked(tmp_path):
    replay = buffer(30, obs=spaces.Box(0, 999, (3, 1)), frame_stack=3, shards=2)
    for i in range(6):
        replay.add(episode(9, 100 * i))
    replay.save(tmp_path)
    assert content(ReplayBuffer.load(tmp_path)) == content(replay)


def test_a_loaded_buffer_draws_what_the_saved_one_would_have(tmp_path):
    replay = wrapped(1)
    replay.save(tmp_path)
    assert (ReplayBuffer.load(tmp_path).sample(99).obs == replay.sample(99).obs).all()


def test_a_second_save_writes_only_new_rows_and_removes_unused_chunks(tmp_path):
    replay = wrapped(1)
    replay.save(tmp_path)
    first = size_of(tmp_path, "rows-*")
    replay.add(episode(3))
    replay.save(tmp_path)
    (new,) = size_of(tmp_path, "rows-*").items() - first.items()
    assert SegmentName.parse(new[0]).rows == 4 and new[1] < 2000
    replay.add(episode(399))
    replay.save(tmp_path)
    assert not size_of(tmp_path, "*").keys() & {*first, new[0]} and len(size_of(tmp_path, "priorities-*")) == 1
    assert content(ReplayBuffer.load(tmp_path)) == content(replay)


def test_saving_copies_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 1_000_000)
    replay = buffer(200_000, priority=PLAIN)
    replay.add(episode(250_000))
    peak, _ = growth_during(lambda: replay.save(tmp_path))
    assert peak < 0.02 * replay.stats()["bytes"]


class Busy:
    """A handle to a buffer's only shard, which does `work` after each call. Answers are copies, as from an actor."""

    remote = True

    def __init__(self, replay, work):
        self.shard, self.work, self.calls = replay.router.handles[0].target, work, 0

    def call(self, method, *args, **kwargs):
        answer = copy.deepcopy(method(self.shard, *args, **kwargs))
        self.calls += 1
        self.work()
        return Answered(answer)


def save_through(handle, replay, folder, pool=None):
    entries = (pool or SegmentFolder(folder / "chunks")).save([handle])
    saving.write_replay_manifest(folder, replay.plan.describe(), entries, "chunks")
    return entries[0]


def growth_during(work):
    """How many bytes more were allocated at the peak, and at the end."""
    tracemalloc.start()
    work()
    end, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak, end


@pytest.mark.parametrize("steps", [3, 24, 60, 399, 1000])  # added between calls, which each read 25 rows
def test_a_save_holds_the_state_at_its_start_however_fast_steps_come(steps, tmp_path, monkeypatch):
    replay, rng, pool = wrapped(1), np.random.default_rng(0), SegmentFolder(tmp_path / "chunks")
    monkeypatch.setattr(log, "SEGMENT_BYTES", 25 * replay.plan.layout.dtype.itemsize)
    shard, pushes = replay.router.handles[0].target, []

    def work():
        rows = replay.encode(episode(steps, reward=rng.random(steps)))
        pushes.append(shard.push(Block(rows, {"main": rng.random(steps + 1)}), PushId(7, len(pushes), 0)))
        replay.update_priorities(replay.sample(50).key, rng.random(50))

    for _ in range(3):  # the later ones build on the chunks of the earlier
        work()
        before, stats, count, handle = content(replay), replay.stats(), len(pushes), Busy(replay, work)
        assert save_through(handle, replay, tmp_path, pool)["pushes"] == [[7, count, []]]
        loaded = ReplayBuffer.load(tmp_path)
        assert handle.calls <= 400 / 25 + 400 / 125 + 4 and content(loaded) == before
        assert loaded.stats()["shards"] == [pytest.approx(stats["shards"][0])]


def test_a_save_that_outruns_the_inserts_takes_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 200_000)
    replay = buffer(20_000, obs=spaces.Box(-np.inf, np.inf, (100,)), priority=PLAIN)
    made = episode(99)
    made.obs = np.zeros((100, 100), np.float32)
    replay.add_all([made] * 201)
    peak, _ = growth_during(lambda: save_through(Busy(replay, lambda: replay.add(made)), replay, tmp_path))
    assert peak < 0.1 * replay.stats()["bytes"]


@pytest.mark.parametrize("dies", [False, True])
def test_an_abandoned_save_keeps_no_rows(dies, tmp_path, monkeypatch):
    replay, lap = buffer(20_000), episode(19_999)
    replay.add(lap)

    def fail():
        replay.add(lap)
        raise ActorLost("No answer.")

    def abandon():
        if dies:
            replay.router.handles[0].call(Shard.begin_save, SaveRequest(1, 100), 0)
            replay.add(lap)
            monkeypatch.setattr("distreplay.replay.storage.unsaved.ABANDONED_SECONDS", -1)
        else:
            with pytest.raises(ActorLost):
                save_through(Busy(replay, fail), replay, tmp_path)
        replay.add(lap)

    assert growth_during(abandon)[1] < 0.1 * replay.stats()["bytes"]


def test_a_save_whose_rows_were_dropped_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("distreplay.replay.storage.unsaved.ABANDONED_SECONDS", -1)
    replay = wrapped(1)
    monkeypatch.setattr(log, "SEGMENT_BYTES", 500)
    with pytest.raises(TimeoutError, match="stalled"):
        save_through(Busy(replay, lambda: replay.add(episode(5))), replay, tmp_path)


def test_a_loaded_shard_drops_the_pushes_that_it_had_stored():
    replay = buffer(1000)
    shard, rows, rng = replay.router.handles[0].target, replay.encode(episode(1)), np.random.default_rng(0)
    shard.end_load({"pushes": [[7, 3, [4, 9]]]})
    stored = {0, 1, 2, 4, 9}
    for number in rng.integers(40, size=150).tolist():
        before = shard.receipt()
        assert (shard.push(Block(rows, {}), PushId(7, number, 3)) == before) == (number in stored)
        stored.add(number)
        shard = pickle.loads(pickle.dumps(shard))
    assert shard.stats()["size"] == len(stored) - 5


def test_pushes_that_come_in_order_leave_no_record_but_their_count():
    replay = buffer()
    shard, rows = replay.router.handles[0].target, replay.encode(episode(1))
    for number in range(500, 800):
        shard.push(Block(rows, {}), PushId(7, number, 500))
    assert shard.snapshot()["pushes"] == [[7, 800, []]]


def test_a_failed_save_leaves_the_one_before(tmp_path, monkeypatch):
    replay = wrapped()
    replay.save(tmp_path)
    before = content(replay)
    replay.add(episode(90))

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        replay.save(tmp_path)
    assert content(ReplayBuffer.load(tmp_path)) == before


@pytest.mark.parametrize("pattern", ["replay.json", "chunks/rows-*", "chunks/priorities-*"])
@pytest.mark.parametrize("harm", ["cut", "flip", "remove"])
def test_a_damaged_file_is_named(pattern, harm, tmp_path):
    wrapped().save(tmp_path)
    path = next(tmp_path.glob(pattern))
    data = bytearray(path.read_bytes())
    data[data.rindex(b"400") if path.suffix == ".json" else data.index(b"NUMPY") + 130] ^= 1
    path.write_bytes(data[: len(data) // 2] if harm == "cut" else data)
    if harm == "remove":
        path.unlink()
    with pytest.raises(ValueError, match=path.name):
        ReplayBuffer.load(tmp_path)


def test_what_would_lose_or_misread_steps_is_refused(tmp_path):
    wrapped().save(tmp_path)
    with pytest.raises(ValueError, match="400 observations, and capacity=300"):
        ReplayBuffer.load(tmp_path, capacity=300)
    manifest = tmp_path / "replay.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": saving.VERSION + 1}))
    with pytest.raises(ValueError, match=f"version {saving.VERSION + 1}"):
        ReplayBuffer.load(tmp_path)


def test_hindsight_must_be_given_again(tmp_path):
    replay = buffer(obs=GOALS, hindsight=Hindsight(at_goal))
    replay.add(goal_episode([0, 1], 5))
    replay.save(tmp_path)
    with pytest.raises(ValueError, match="pass hindsight"):
        ReplayBuffer.load(tmp_path)
    assert ReplayBuffer.load(tmp_path, hindsight=Hindsight(at_goal, fraction=1)).sample(4).reward.all()


def test_an_empty_buffer_saves_and_loads(tmp_path):
    buffer(priority=PLAIN, shards=2, demo_share=0.5).save(tmp_path)
    loaded = ReplayBuffer.load(tmp_path)
    loaded.add(episode(2))
    assert len(loaded) == 2
