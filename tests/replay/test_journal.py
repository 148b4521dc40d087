"""The log of segments: what comes back after a crash or damage, and what stays on disk."""

import errno
import logging
import os
import pickle
import time

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import Derived, Hindsight, ReplayBuffer
from distreplay.core.errors import ActorLost
from distreplay.core.rpc import Answered
from distreplay.replay.io.loading import SavedReplay, load_shard
from distreplay.replay.io.saving import save_replay
from distreplay.replay.journal import log, scrub
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.journal.segment import SegmentName
from distreplay.replay.journal.writer import Journal
from distreplay.replay.routing import shard_router
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.host import SerialHandle
from tests.support.buffers import GOALS, PLAIN, at_goal, buffer, content, episode, goal_episode
from tests.support.journals import harm, segments_in
from tests.support.runs import wait_for


class Actor:
    """A shard that is called as if it were in another process, and dies after `lives` more calls."""

    remote = True

    def __init__(self, plan):
        self.shard, self.lives = Shard(plan), np.inf

    def call(self, method, *args, **kwargs):
        self.lives -= 1
        if self.lives < 0:
            return Lost(None)
        answer = pickle.loads(pickle.dumps(method(self.shard, *pickle.loads(pickle.dumps(args)), **kwargs)))
        return Lost(None) if self.lives == 0 else Answered(answer)  # the last call runs, but its answer is lost


class Lost(Answered):
    def result(self):
        raise ActorLost("It died.")


def journaled(replay, folder):
    """Save an empty buffer as a journal's folder. Returns its segments, and a function that flushes each shard."""
    segments = SegmentFolder(folder / "chunks")
    save_replay(segments, replay.router.handles, {**replay.plan.describe(), "journal": True})
    return segments, lambda: [segments.log(i).flush(handle) for i, handle in enumerate(replay.router.handles)]


@pytest.mark.parametrize("seed", range(8))
def test_shards_that_die_at_any_call_lose_no_step_and_store_none_twice(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 700)
    monkeypatch.setattr(log, "SMALL_SHARE", 100)
    monkeypatch.setattr(log, "MERGE_COUNT", 5 if seed % 2 else 10**6)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, twin = np.random.default_rng(seed), buffer(10_000, priority=PLAIN, n_step=2, shards=2)
    plans = [handle.target.plan for handle in twin.router.handles]
    actors = [Actor(plan) for plan in plans]
    senders = [ReplayBuffer.attach(twin.plan, ShardRouter(actors, 2, supervised=True)) for _ in range(3)]
    segments, _ = journaled(senders[0], tmp_path)

    def replace(shard):
        actors[shard] = Actor(plans[shard])
        load_shard(segments.path, segments.log(shard).entry, actors[shard], twin.plan.layout)
        actors[shard].call(Shard.acknowledge, 0)
        for sender in senders:
            sender.router.set_shard(shard, actors[shard])

    def flush(shard):
        try:
            actors[shard].call(Shard.acknowledge, segments.log(shard).flush(actors[shard])["head"]).result()
        except ActorLost:
            replace(shard)

    replace(0), replace(1)
    for number in range(80):
        made = episode(steps := int(rng.integers(1, 12)), 100 * number, id=number)
        for replay in (twin, senders[rng.integers(3)]):
            replay.add(made, np.arange(steps) + number)
        if rng.random() < 0.15:
            actors[rng.integers(2)].lives = rng.integers(1, 5)
        if rng.random() < 0.3:
            flush(int(rng.integers(2)))
    while any(sender.router.settle() for sender in senders):
        flush(0), flush(1)
        for sender in senders:
            sender.router._poll()
    assert content(ReplayBuffer.load(tmp_path)) == content(twin)


def test_a_sender_keeps_a_push_until_the_journal_has_it_and_then_only_so_much(monkeypatch):
    monkeypatch.setattr(shard_router, "MAX_KEPT_BYTES", 5000)
    monkeypatch.setattr(shard_router, "PATIENCE_SECONDS", 0.05)
    plain = buffer()
    (actor := Actor(plain.router.handles[0].target.plan)).call(Shard.acknowledge, 0, "No space left")
    sender = ReplayBuffer.attach(plain.plan, router := ShardRouter([actor], 1, supervised=True))
    while not router.backlogged:
        sender.add(episode(3))
        router.settle()
    assert router.settle(everything=True) == 5
    actor.call(Shard.acknowledge, 4 * 3 - 1)  # all of two pushes, and part of the third
    assert router.settle() == 3 and not router.backlogged


def test_steps_since_a_save_come_back_with_the_priorities_of_their_flush(tmp_path):
    replay = buffer(priority=PLAIN)
    replay.add(episode(2), [1, 2])
    _, flush = journaled(replay, tmp_path)
    replay.add(episode(2, 10), [3, 4])
    flush()
    replay.update_priorities(replay.keys(), [9] * 4)
    replay.add(episode(2, 20), [5, 6])
    loaded = ReplayBuffer.load(tmp_path)
    assert loaded.get_priorities(loaded.keys()).tolist() == [1, 2, 3, 4]


def test_a_flush_that_was_cut_off_counts_for_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 400)
    replay = buffer()
    _, flush = journaled(replay, tmp_path)
    replay.add(episode(3))
    flush()
    before = content(replay)
    replay.add(episode(60, 100))
    flush()
    *parts, last = segments_in(tmp_path)[1:]
    last.unlink()
    assert len(parts) > 2 and content(ReplayBuffer.load(tmp_path)) == before and not caplog.text


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("how", ["cut", "flip", "remove"])
@pytest.mark.parametrize("which", [0, 2, 4])
def test_a_damaged_segment_costs_its_own_steps(which, how, shards, tmp_path, caplog):
    replay = buffer(1000, priority=PLAIN, n_step=3)
    _, flush = journaled(replay, tmp_path)
    for number in range(5):
        replay.add_all([episode(7, 100 * number + 10 * i, id=2 * number + i) for i in range(2)], [np.arange(7)] * 2)
        flush()
    harm(path := segments_in(tmp_path)[which], how)
    loaded = ReplayBuffer.load(tmp_path, shards=shards)
    assert content(loaded) == {key: step for key, step in content(replay).items() if key[0] // 2 != which}
    if how != "remove":
        assert f"{path} is cut short or corrupt. It held 14 steps." in caplog.text
    elif which < 4:  # nothing shows that a newer one ever was
        assert f"the 16 observations from {16 * which} on" in caplog.text
    assert sum(map(len, loaded.episodes())) == len(loaded) == 56
    loaded.save(tmp_path / "again")
    assert content(ReplayBuffer.load(tmp_path / "again")) == content(loaded)


def test_any_flipped_byte_of_a_segment_is_found_or_changes_nothing(tmp_path):
    replay = buffer(priority=PLAIN)
    replay.add(episode(3), [1, 2, 3])
    replay.save(tmp_path)
    (path,) = segments_in(tmp_path)
    data, found = path.read_bytes(), 0

    def read():
        (saved := SavedReplay(tmp_path)).verify()
        return [(b.rows.tobytes(), b.priorities["main"].tolist()) for b in saved.blocks(saved.stores[0])]

    before = read()
    for at in range(0, len(data), 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            assert read() == before
        except ValueError as error:
            assert path.name in str(error)
            found += 1
    assert found > 0.8 * len(data) / 3


@pytest.mark.parametrize("shards", [1, 2])
def test_an_episode_that_a_hole_cuts_is_truncated_and_its_stacks_and_goals_stay_true(shards, tmp_path, monkeypatch):
    space = spaces.Dict({**GOALS.spaces, "frames": spaces.Box(0, 999, (3, 1))})
    options = {"frame_stack": {"frames": 3}, "n_step": 2, "gamma": 1.0, "derived": Derived(return_to_go=True)}
    hindsight = Hindsight(at_goal, fraction=1)
    replay, made = (
        buffer(200, obs=space, hindsight=hindsight, **options),
        goal_episode(range(31), -1, np.ones(30), True),
    )
    made.obs["frames"] = made.obs["achieved_goal"]
    replay.add(made)
    monkeypatch.setattr(log, "SEGMENT_BYTES", 10 * replay.plan.layout.dtype.itemsize)
    replay.save(tmp_path)
    hole = SegmentName.parse((path := segments_in(tmp_path)[1]).name)
    first, last = hole.start - 1, hole.start + hole.rows  # the rows beside the hole
    harm(path, "flip")
    with pytest.raises(ValueError, match=f"{path.name}.*skip_damaged"):
        ReplayBuffer.load(tmp_path, hindsight=hindsight)

    loaded = ReplayBuffer.load(tmp_path, hindsight=hindsight, skip_damaged=True, shards=shards)
    batch = loaded.get(loaded.keys())
    ends = np.where(batch.step < first, first, 30)
    assert sorted(batch.step) == [*range(first), *range(last + 2, 30)]
    assert (batch.obs["frames"][..., 0] == np.maximum(batch.step[:, None] + [-2, -1, 0], 0)).all()
    assert (batch.next_obs["achieved_goal"][:, 0] == np.minimum(batch.step + 2, ends)).all()
    assert (batch.terminated == (batch.step >= 28)).all()
    drawn = loaded.sample(2000)
    goals = drawn.obs["desired_goal"][:, 0]
    assert ((goals > drawn.step) & (goals <= np.where(drawn.step < first, first, 30))).all()


def test_no_merge_hides_a_hole_from_the_episode_that_runs_into_it(tmp_path, monkeypatch):
    replay = buffer(200, n_step=3)
    replay.add(episode(39))
    monkeypatch.setattr(log, "SEGMENT_BYTES", 10 * replay.plan.layout.dtype.itemsize)
    replay.save(tmp_path)
    harm(segments_in(tmp_path)[2], "flip")
    loaded = ReplayBuffer.load(tmp_path, skip_damaged=True)
    shard_log = loaded._segments.log(0)
    shard_log.entry["chunks"][0]["bytes"] = 10**9  # so that it is not merged
    for name, value in (("SEGMENT_BYTES", 10**6), ("MERGE_COUNT", 1)):
        monkeypatch.setattr(log, name, value)
    shard_log.flush(loaded.router.handles[0])
    loaded.save(tmp_path)
    again = ReplayBuffer.load(tmp_path)
    assert [len(one) for one in again.episodes()] == [19, 9] and content(again) == content(loaded)


@pytest.mark.parametrize("how", ["cut", "flip", "remove", "rot"])
def test_a_save_finds_a_damaged_segment_and_writes_only_its_rows_again(how, tmp_path, monkeypatch, caplog):
    replay = buffer(priority=PLAIN)
    if how == "rot":  # neither its size nor its time changes
        monkeypatch.setattr(SegmentFolder, "_stamp", lambda self, name: (1, 1))
    else:
        monkeypatch.setattr(scrub, "SCRUB_SECONDS", -1)
    for number in range(4):
        replay.add(episode(5, 10 * number))
        replay.save(tmp_path)
    before = segments_in(tmp_path)
    harm(before[2], how)
    replay.save(tmp_path)
    assert f"{before[2]} is" in caplog.text and "Its 5 steps are written again" in caplog.text
    assert set(before) - set(segments_in(tmp_path)) == {before[2]} and len(segments_in(tmp_path)) == 4
    assert content(ReplayBuffer.load(tmp_path)) == content(replay)


def test_damaged_priorities_cost_no_step(tmp_path, caplog):
    replay = buffer(priority=PLAIN)
    replay.add(episode(2), [1, 2])
    replay.save(tmp_path)
    replay.update_priorities(replay.keys(), [8, 9])
    replay.save(tmp_path)
    (path,) = tmp_path.glob("chunks/priorities-*")
    path.write_bytes(b"")
    loaded = ReplayBuffer.load(tmp_path, skip_damaged=True)
    assert loaded.get_priorities(loaded.keys()).tolist() == [1, 2] and path.name in caplog.text


def test_two_buffers_that_save_to_one_folder_never_mix(tmp_path):
    (original := buffer()).add(episode(3))
    original.save(tmp_path)
    both = [ReplayBuffer.load(tmp_path) for _ in range(2)]
    for turn in range(4):
        both[turn % 2].add(episode(3, 10 * turn + 10))
        both[turn % 2].save(tmp_path)
        assert content(ReplayBuffer.load(tmp_path)) == content(both[turn % 2])


@pytest.fixture
def running(tmp_path):
    """A buffer of 60 rows whose journal is running, and a function that waits until that has caught up."""
    plain, handle = buffer(60, priority=PLAIN), SerialHandle("shard")
    handle.create(Shard, plain.router.handles[0].target.plan)
    replay = ReplayBuffer.attach(plain.plan, ShardRouter([handle], 1))
    handle.call(Shard.acknowledge, 0)
    journal = Journal(journaled(replay, tmp_path)[0], 1, lambda _: handle, seconds=0.001)
    journal.start()

    def catch_up():
        journal.hurry()
        wait_for(lambda: (receipt := handle.call(Shard.receipt).result()).durable == receipt.head, 30)

    yield replay, journal, catch_up
    journal.close()


@pytest.mark.parametrize(("steps", "most"), [(1, 12), (19, 4)])
def test_the_files_stay_few_as_small_segments_merge_and_evicted_ones_go(steps, most, running, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MERGE_COUNT", 4)
    replay, journal, catch_up = running
    for number in range(20 if steps == 1 else 10):
        replay.add(episode(steps, 100 * number))
        catch_up()
    journal.close()
    assert len(segments_in(tmp_path)) <= most + 4 * (steps > 1)
    assert content(ReplayBuffer.load(tmp_path)) == content(replay)


def test_a_full_disk_acknowledges_nothing_until_it_has_room(running, tmp_path, monkeypatch, caplog):
    replay, journal, catch_up = running
    caplog.set_level(logging.WARNING)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        replay.add(episode(5))
        wait_for(lambda: replay.router.ask(Shard.receipt)[0].problem, 30)
        (receipt,) = replay.router.ask(Shard.receipt)
        assert receipt.durable == 0 and "No space left" in receipt.problem and not segments_in(tmp_path)
    catch_up()
    journal.close()
    assert caplog.text.count("cannot write shard 0") == 1 and journal.error is None
    assert content(ReplayBuffer.load(tmp_path)) == content(replay)


@pytest.mark.parametrize("large", [9, 14, 19])
def test_no_merge_takes_away_the_last_segment_of_a_larger_flush(large, running, tmp_path, monkeypatch):
    """Without that one, the flush would look cut off, and its other segments would count for nothing."""
    replay, journal, catch_up = running
    monkeypatch.setattr(log, "MERGE_COUNT", 3)
    monkeypatch.setattr(log, "SEGMENT_BYTES", 8 * replay.plan.layout.dtype.itemsize)
    # The size of a file is mostly its headers here, so it is the rows that make one small.
    monkeypatch.setattr(log, "_is_small", lambda segment: segment["rows"] < 8)
    replay.add(episode(large))
    catch_up()
    for number in range(1, 16):
        replay.add(episode(1, 100 * number))
        catch_up()
    journal.close()
    assert len(segments_in(tmp_path)) < 16
    assert content(ReplayBuffer.load(tmp_path)) == content(replay) and len(replay) == large + 15


def test_a_load_checks_its_options_against_the_steps_that_only_the_journal_has(tmp_path):
    replay = buffer(1000)
    _, flush = journaled(replay, tmp_path)
    writer = replay.writer(piece_steps=5)
    writer.reset(np.zeros(1, "f4"))
    for step in range(50):
        writer.step(0, np.full(1, step + 1, "f4"), 1.0, False, step == 49, {})
    flush()
    for options, message in (({"n_step": 3}, "cut into pieces"), ({"capacity": 20}, "would drop some")):
        with pytest.raises(ValueError, match=message):
            ReplayBuffer.load(tmp_path, **options)


def test_sizes_that_are_numpy_integers_are_saved(tmp_path):
    replay = buffer(np.int64(20), shards=np.int64(2))
    for number in range(6):
        replay.add(episode(5, 10 * number))
    replay.save(tmp_path)
    assert content(ReplayBuffer.load(tmp_path)) == content(replay)


def test_a_segment_does_not_grow_with_the_senders_that_have_ever_added(tmp_path):
    plain = buffer(10_000)
    actor = Actor(plain.router.handles[0].target.plan)
    for number in range(300):
        (sender := ReplayBuffer.attach(plain.plan, ShardRouter([actor], 1))).add(episode(1, number))
    _, flush = journaled(sender, tmp_path)
    sender.add(episode(1))
    assert flush()[0]["chunks"][-1]["bytes"] < 2000 and len(ReplayBuffer.load(tmp_path)) == 301


def test_a_checkpoint_that_is_stuck_in_its_priorities_counts_as_the_journals_lag(tmp_path, monkeypatch):
    (replay := buffer(priority=PLAIN)).add(episode(3))
    segments, _ = journaled(replay, tmp_path)
    journal, lags, write = Journal(segments, 1, lambda _: None), [], log.write_data
    segments.log(0).writing_since = None

    def slow(*args):
        lags.append(journal.lag(time.monotonic() + 60))
        return write(*args)

    monkeypatch.setattr(log, "write_data", slow)
    segments.save(replay.router.handles)
    assert lags[0] >= 60
