"""A person's steps are marked rows of the shards, and any episode can be set aside."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import Hindsight, Prioritized, ReplayBuffer, SequenceSpec
from distreplay.datasets import read_dataset
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.journal.folder import SegmentFolder
from distreplay.replay.storage.shard import Shard
from tests.support.buffers import GOALS, PLAIN, assert_follows, at_goal, buffer, content, episode, goal_episode

STORED = Path(__file__).parents[1] / "checkpoint/stored"


def is_helped(numbers):
    return np.asarray(numbers) % 10 >= 7


def played(steps, first, marks=None, **more):
    """Its id is its first observation."""
    marks = is_helped(range(first, first + steps)) if marks is None else np.full(steps, marks)
    return episode(steps, first, info={"is_intervention": marks}, id=first, **more)


def held(replay):
    return sorted(replay.get(replay.keys()).obs[:, 0].astype(int).tolist())


def marks_of(episodes):
    return sorted(int(x) for one in episodes for x in one.obs[:-1, 0][one.info["is_intervention"]])


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("priority", [None, Prioritized(alpha=1, eps=0, normalize="buffer")])
def test_a_persons_steps_and_a_datasets_fill_the_share_as_one_distribution(shards, priority):
    replay = buffer(300, shards=shards, demo_share=0.25, priority=priority)
    weights = np.random.default_rng(0).uniform(1, 4, 45) if priority else np.ones(45)
    for first in range(0, 40, 10):
        replay.add(played(10, first))
    replay.add(episode(5, 40), demo=True)
    keys = replay.keys()
    numbers = replay.get(keys).obs[:, 0].astype(int)
    if priority:
        replay.update_priorities(keys, weights[numbers])
    shown = is_helped(range(45)) | (np.arange(45) >= 40)
    within = weights / np.where(shown, weights[shown].sum(), weights[~shown].sum())

    batch = replay.sample(8000, beta=1.0)
    drawn = batch.obs[:, 0].astype(int)
    assert_follows(drawn[:6000], weights * ~shown)
    assert_follows(drawn[6000:], weights * shown)
    chance = within * np.where(shown, 0.25, 0.75)
    assert np.allclose(batch.probability, chance[drawn]) and np.allclose(replay.get(keys).probability, chance[numbers])
    relative = within * np.where(shown, shown.sum(), (~shown).sum())
    assert np.allclose(batch.weight, relative.min() / relative[drawn])
    stats = replay.stats()
    assert (len(replay), stats["added"], stats["interventions"], stats["demonstrations"]) == (45, 45, 12, 17)


def test_without_a_demo_share_marks_are_kept_and_change_no_draw():
    marked, plain = buffer(), buffer()
    marked.add(played(20, 0))
    plain.add(episode(20))
    assert np.array_equal(marked.sample(50).obs, plain.sample(50).obs)
    assert marks_of(marked.episodes()) == [7, 8, 9, 17, 18, 19] and next(plain.episodes()).info == {}


@pytest.mark.parametrize("priority", [None, PLAIN])
def test_a_sequence_with_any_step_of_a_person_is_on_that_side(priority):
    rng = np.random.default_rng(0)
    replay = buffer(60, demo_share=0.5, priority=priority, sequences=SequenceSpec(4, burn_in=1, stride=3))
    helped = rng.random(400) < 0.1
    helped[:20] = helped[200:330] = False
    for first in range(0, 400, 10):
        replay.add(episode(10, first, info={"is_intervention": helped[first : first + 10]}, id=first))
        if first % 70 == 60:
            replay.set_aside([first - 10])
        starts = [number for number in held(replay) if number % 10 % 3 == 0]
        of_person = {start for start in starts if helped[start : min(start + 4, start // 10 * 10 + 10)].any()}
        others = set(starts) - of_person
        batch = replay.sample_sequences(1200)
        drawn = batch.episode + batch.step
        assert set(drawn[:600]) == others and set(drawn[600:]) == (of_person or others)


def test_windows_and_episodes_go_with_their_first_step():
    replay = buffer(demo_share=0.5, shards=2, priority=PLAIN)
    replay.add(played(12, 0))
    replay.add(played(6, 17))
    windows = replay.sample_windows(200, 3).obs[:, 0, 0]
    assert set(windows[:100]) == {*range(7), 20} and set(windows[100:]) == {7, 8, 9, 17, 18, 19}
    assert replay.sample_episodes(2).episode.tolist() == [0, 17]


def test_a_persons_step_takes_its_goals_from_the_whole_episode():
    replay = buffer(obs=GOALS, demo_share=1.0, hindsight=Hindsight(at_goal, fraction=1))
    replay.add(goal_episode([0, 1, 2, 3, 4], 9, info={"is_intervention": [False, True, False, False]}))
    batch = replay.sample(100)
    assert set(batch.step) == {1} and set(batch.obs["desired_goal"][:, 0]) == {2, 3, 4}


def test_random_goals_are_found_where_a_person_took_every_step():
    replay = buffer(obs=GOALS, demo_share=0.5, hindsight=Hindsight(at_goal, strategy="random", fraction=1))
    replay.add(goal_episode([0, 1, 2], 9, info={"is_intervention": [True, True]}))
    assert set(replay.sample(100).obs["desired_goal"][:, 0]) == {1, 2}


def test_a_persons_steps_outlast_the_policys_within_half_the_capacity():
    replay = buffer(100, demo_share=0.5, priority=PLAIN, n_step=2)
    replay.add(played(9, 0, marks=True, reward=np.arange(9)), np.arange(1, 10))
    replay.add(episode(5, 9000, id=9000), demo=True)
    before = content(replay)
    for first in range(10, 1000, 10):
        replay.add(played(9, first, marks=False))
    assert before.items() <= content(replay).items() and replay.stats()["rows"] <= 100 + 6

    for first in range(1000, 3000, 10):  # hours of teleoperation
        replay.add(played(9, first, marks=True))
    assert held(replay) == [*(n for n in range(2900, 3000) if n % 10 < 9), *range(9000, 9005)]
    for first in range(3000, 4000, 10):
        replay.add(played(9, first, marks=False))
    stats = replay.stats()
    assert marks_of(replay.episodes()) == [n for n in range(2950, 3000) if n % 10 < 9]
    assert stats["added"] == 400 * 9 + 5 == stats["size"] + stats["evicted"]


def test_a_persons_frames_stay_as_they_were_and_take_no_more_room():
    replay = buffer(60, obs=spaces.Box(0, 255, (64, 64), np.uint8), demo_share=0.5, compress="none")
    rng, shown = np.random.default_rng(0), played(9, 0, marks=True)
    shown.obs = rng.integers(0, 256, (10, 64, 64), np.uint8)
    replay.add(shown)
    for first in range(10, 400, 10):
        more = played(9, first, marks=False)
        more.obs = rng.integers(0, 256, (10, 64, 64), np.uint8)
        replay.add(more)
        assert replay.stats()["bytes"] <= replay.plan.bytes
    batch = replay.sample(40)
    assert np.array_equal(batch.obs[20:], shown.obs[batch.step[20:]])


@pytest.mark.parametrize("seed", range(6))
def test_marks_and_episodes_set_aside_follow_a_model_through_saves_and_other_shards(seed, tmp_path):
    rng = np.random.default_rng(seed)
    options = {"priority": PLAIN if seed % 2 else None, "demo_share": 0.5 * (seed % 3 > 0)}
    replay = buffer(60 if seed % 4 else 1000, shards=int(rng.integers(1, 3)), **options)
    owner, aside = {}, set()
    for move in range(60):
        ids = rng.permutation(sorted(set(owner.values())))[-2:].tolist() if rng.random() < 0.5 else []
        ids += [max(owner.values(), default=-1)]
        before = set(held(replay))
        match rng.integers(8):
            case 0:
                steps = replay.set_aside(ids)
                aside |= set(ids)
                assert set(held(replay)) == {n for n in before if owner[n] not in ids}
                assert steps >= len(before) - len(replay)
            case 1:
                replay.put_back(ids)
                aside -= set(ids)
                assert before <= set(held(replay)) and not set(ids) & set(replay.episodes_aside())
            case 2:
                replay.save(tmp_path / "saved")
                counts = [replay.stats()[name] for name in ("set_aside", "interventions", "added")]
                replay = ReplayBuffer.load(tmp_path / "saved", shards=int(rng.integers(1, 4)))
                assert set(held(replay)) == before
                assert [replay.stats()[name] for name in ("set_aside", "interventions", "added")] == counts
                assert SavedReplay(tmp_path / "saved").added == len(owner)
                assert sum(map(len, read_dataset(tmp_path / "saved"))) == len(before)
            case 3 if move % 2:
                replay = pickle.loads(pickle.dumps(replay))
            case _:
                first, steps = len(owner), int(rng.integers(1, 8))
                replay.add(played(steps, first), demo=bool(options["demo_share"]) and rng.random() < 0.1)
                owner |= dict.fromkeys(range(first, first + steps), first)
        now, stats = held(replay), replay.stats()
        assert len(set(now)) == len(now) == stats["size"] and not {owner[n] for n in now} & aside
        assert stats["size"] + stats["set_aside"] + stats["evicted"] == len(owner) and stats["evicted"] >= 0
        assert stats["interventions"] == is_helped(now).sum()
        if replay.capacity == 1000:
            assert now == [n for n in owner if owner[n] not in aside] and not stats["evicted"]
        if stats["interventions"]:
            assert marks_of(replay.episodes()) == [n for n in now if is_helped(n)]
        if now:
            assert set(replay.sample(64).obs[:, 0]) <= set(now)
            assert set(replay.sample_windows(8, 1).obs[:, 0, 0]) <= set(now)


def test_a_piece_that_comes_after_its_episode_was_set_aside_joins_it():
    replay = buffer(shards=2)
    replay.add(episode(3, id=7, continues=True))
    assert replay.set_aside([7]) == 3
    replay.add(episode(4, first=3, id=7, start=3))
    assert (len(replay), replay.episodes_aside(), list(replay.episodes())) == (0, [7], [])
    assert replay.put_back([7]) == 7 and [len(one) for one in replay.episodes()] == [7]


def test_the_journal_keeps_that_an_episode_is_set_aside_and_put_back(tmp_path):
    replay = buffer()
    replay.add(played(5, 0))
    replay.add(played(5, 5))
    replay.save(tmp_path)
    handle, segments = replay.router.handles[0], SegmentFolder(tmp_path / "chunks")
    segments.adopt(0, SavedReplay(tmp_path).stores[0], same_log=True)
    handle.call(Shard.acknowledge, handle.call(Shard.receipt).result().head)
    for change, expected in ((Shard.set_aside, (5, 5, 0)), (Shard.put_back, (10, 0, 3))):
        handle.call(change, [5])
        receipt = handle.call(Shard.receipt).result()
        assert receipt.durable < receipt.head
        segments.log(0).flush(handle)
        saved = SavedReplay(tmp_path)
        saved.recover(follow=True)
        assert tuple(saved.stores[0][name] for name in ("size", "set_aside", "interventions")) == expected


@pytest.mark.parametrize("shards", [1, 2])
def test_a_run_of_format_2_reads_with_each_step_once_and_marked(shards, tmp_path):
    """Its steps are numbered by their reward. Those of 3 to 5, 24 to 26 and 45 to 47 are left only as copies."""
    run = STORED / "0.3.0/helped"
    steps = [3, 4, 5, *range(7, 14), 24, 25, 26, 45, 46, 47, *range(49, 86), 1000, 1001, 1002]
    helped = [3, 4, 5, 24, 25, 26, 45, 46, 47, 66, 67, 68]
    checkpoint = max(run.glob("checkpoints/0*"))
    assert sum(entry["size"] for entry in json.loads((checkpoint / "replay.json").read_text())["stores"]) == 59
    replay = ReplayBuffer.load(checkpoint, shards=shards)
    replay.save(tmp_path)
    for episodes in (list(read_dataset(run)), list(replay.episodes()), list(read_dataset(tmp_path))):
        assert sorted(x for one in episodes for x in one.reward) == steps and marks_of(episodes) == helped
    assert set(replay.sample(1000).obs[500:, 0]) == {*helped, 1000, 1001, 1002}
    assert SavedReplay(tmp_path).added == 86 + 3


def test_the_sample_of_format_3_has_its_marks_and_its_episode_set_aside():
    replay = ReplayBuffer.load(STORED / "format-3/helped")
    assert held(replay) == [*range(10), *range(20, 30)] and marks_of(replay.episodes()) == [7, 8, 9, 27, 28, 29]
    assert replay.put_back(replay.episodes_aside()) == 10 and replay.stats()["interventions"] == 9
