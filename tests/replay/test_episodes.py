import copy
import subprocess
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

from distreplay import Derived, Episode, Masks, ReplayBuffer, RewardClip
from distreplay.replay.journal import log
from tests.support.buffers import ACTION, LINE, PLAIN, assert_follows, buffer, content, episode


def test_a_buffer_loads_neither_ray_nor_torch():
    code = (
        "import sys, gymnasium, numpy, distreplay as d; box = gymnasium.spaces.Box(0, 1, ()); "
        "r = d.ReplayBuffer(box, box, 9); r.add(d.Episode(obs=[0, 1], action=[0], reward=[0], terminated=True)); "
        "r.sample(1); print({'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_truncation_bootstraps_and_termination_does_not():
    replay = buffer(n_step=3, gamma=0.5)
    replay.add(episode(3, reward=[1, 2, 4]))
    replay.add(episode(3, reward=[1, 2, 4], terminated=True))
    batch = replay.get(replay.keys())
    assert (batch.reward + batch.discount * 8).tolist() == [4, 6, 8, 3, 4, 4]


def test_rewards_are_never_cast_to_integers():
    replay = buffer(n_step=2, gamma=1)
    replay.add(episode(2, reward=[0.25, 0.25]))
    assert replay.get(replay.keys()).reward.tolist() == [0.5, 0.25]


def test_no_window_mixes_episodes_across_the_wrap():
    replay = buffer(10)
    replay.add(episode(6))
    replay.add(episode(5, first=100))
    drawn = {tuple(window.ravel()) for window in replay.sample_windows(500, 3).obs}
    assert drawn == {(3, 4, 5, 6), (100, 101, 102, 103), (101, 102, 103, 104), (102, 103, 104, 105)}
    with pytest.raises(ValueError, match=r"6 steps .* has 5"):
        replay.sample_windows(1, 6)


def test_an_episode_longer_than_a_shard_keeps_its_newest_steps():
    replay = buffer(10)
    replay.add(episode(50))
    assert replay.get(replay.keys()).step.tolist() == list(range(41, 50))
    with pytest.raises(ValueError, match=r"50 steps.*holds 10"):
        buffer(10, derived=Derived(return_to_go=True)).add(episode(50))


def test_every_kind_of_space_keeps_its_dtype():
    obs = spaces.Dict(
        arm=spaces.Tuple((spaces.Box(-9, 9, (2, 3), np.float64), spaces.Discrete(4, start=-1))),
        bits=spaces.MultiBinary(3),
        deep=spaces.Dict(dials=spaces.MultiDiscrete([3, 9]), count=spaces.Box(0, 2**62, (), np.int64)),
    )
    action = spaces.Tuple((spaces.Box(-1, 1, (1,), np.float16), spaces.Discrete(3)))
    obs.seed(0)
    seen, acted = [obs.sample() for _ in range(2)], action.sample()
    replay = ReplayBuffer(obs, action, 10)
    writer = replay.writer()
    writer.reset(seen[0])
    writer.step(acted, seen[1], 1.0, True, False)
    batch = replay.sample(1)
    assert isinstance(batch.obs["arm"], tuple) and isinstance(batch.action, tuple)
    for space, found, given in ((replay.spec.obs, batch.next_obs, seen[1]), (replay.spec.action, batch.action, acted)):
        for path, value in space.flatten(found).items():
            assert value.dtype == space.leaves[path].dtype and (value[0] == space.flatten(given)[path]).all()


def test_fields_of_every_size_come_back_unchanged():
    rng, sizes = np.random.default_rng(0), range(1, 140)
    replay = buffer(12, extra={f"of{size}": ((size,), "uint8") for size in sizes})
    for _ in range(3):
        extra = {f"of{size}": rng.integers(256, size=(6, size), dtype=np.uint8) for size in sizes}
        replay.add(episode(6, extra=extra))
        stored = replay.get(replay.keys()[-6:]).extra
        assert all((stored[name] == values).all() for name, values in extra.items())


def test_the_return_to_go_follows_the_options_of_a_load_that_splits_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 300)
    replay, rewards = buffer(70), np.random.default_rng(0).normal(size=(3, 30))
    for reward in rewards:
        replay.add(episode(30, reward=reward))
    replay.save(tmp_path)
    assert len(list(tmp_path.glob("chunks/*"))) > 6
    options = {"gamma": 0.9, "reward_clip": RewardClip(-1, 1), "derived": Derived(return_to_go=True)}
    loaded = ReplayBuffer.load(tmp_path, **options)
    batch = loaded.get(loaded.keys())
    ahead = [rewards[e, t:].clip(-1, 1) for e, t in zip(batch.episode, batch.step, strict=True)]
    assert np.allclose(batch.extra["return_to_go"], [r @ 0.9 ** np.arange(len(r)) for r in ahead], atol=1e-6)
    assert np.allclose(batch.extra["final_discount"], 0.9 ** (30 - batch.step))


def test_storage_options_shrink_rows():
    obs = spaces.Dict(image=spaces.Box(0, 1, (256,)), state=spaces.Box(-9, 9, (2,), np.float64), junk=LINE)
    replay = buffer(obs=obs, storage={"image": "uint8", "state": np.float32, "junk": "drop"})
    image = np.tile(np.float32(np.arange(256) / 255), (2, 1))
    replay.add(Episode(obs={"image": image, "state": np.ones((2, 2))}, action=[0], reward=[0], terminated=False))
    found = replay.sample(1).obs
    assert set(found) == {"image", "state"} and found["state"].dtype == np.float32
    assert found["image"].dtype == np.float32 and (found["image"] == image[:1]).all()
    assert next(replay.batches(1, decode=False)).obs["image"].tolist() == [list(range(256))]
    assert replay.stats()["bytes"] == 2 * (28 + 256 + 8 + 8 + 1)


def test_a_stacked_frame_is_stored_once_and_may_be_given_once():
    replay = buffer(obs=spaces.Box(0, 255, (4, 84, 84), np.uint8), frame_stack=4, priority=PLAIN)
    assert replay.stats()["bytes"] / 100 < 7300
    made = episode(2)
    made.obs = np.arange(1, 4, dtype=np.uint8)[:, None, None] * np.ones((84, 84), np.uint8)
    replay.add(made)
    assert replay.get(replay.keys()).next_obs[:, :, 0, 0].tolist() == [[1, 1, 1, 2], [1, 1, 2, 3]]
    made.obs = np.random.default_rng(0).integers(0, 255, (3, 4, 84, 84), np.uint8)
    with pytest.raises(ValueError, match="not a frame stack"):
        replay.add(made)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((2, 1))}, r"obs must have shape \(3, 1\)"),
        ({"obs": [[0], [np.nan], [0]]}, "obs is nan at step 1"),
        ({"obs": [[0], [1e300], [0]]}, "float32"),
        ({"obs": [[0], [0, 1], [0]]}, "one shape"),
        ({"action": [0, 2]}, "action is 2 at step 1"),
        ({"action": [0, 0.5]}, "int64"),
        ({"reward": [0, np.inf]}, "reward is inf"),
        ({"reward": []}, "at least 1"),
        ({"reward": ["a", "b"]}, "numbers"),
        ({"terminated": [False, True]}, "one bool"),
        ({"info": {"price": [0, 0]}}, r"info\['cost'\].*price"),
        ({"info": {"cost": np.zeros((2, 3))}}, r"\(2,\), not \(2, 3\)"),
        ({"extra": {"note": [0, 0]}}, "Declare it"),
        ({"continues": True}, "needs 1 steps after"),
    ],
)
def test_a_bad_episode_is_refused_and_changes_nothing(change, message):
    replay = buffer(info={"cost": float}, n_step=2, priority=PLAIN)
    good = episode(2, info={"cost": [0, 0]})
    replay.add(good)
    before = content(replay)
    with pytest.raises(ValueError, match=message):
        replay.add_all([good, Episode(**vars(good) | change)])
    assert content(replay) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 10**13}, "is free"),
        ({"capacity": 3, "shards": 2}, "one step needs 2"),
        ({"n_step": 0}, "n_step"),
        ({"priority": 0.6}, "Prioritized"),
        ({"storage": {"obs": "uint8"}}, "within 0..1"),
        ({"storage": {"ob": "float16"}}, "Did you mean obs"),
        ({"frame_stack": 4}, "does not start with 4"),
        ({"frame_stak": 4}, "Did you mean frame_stack"),
        ({"obs": spaces.Text(5)}, "Text"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        buffer(**options)


def test_a_batch_owns_its_arrays_and_the_buffer_its_own():
    replay, made = buffer(), episode(9)
    replay.add(made)
    made.obs[:] = -1
    first = replay.sample(64)
    kept = copy.deepcopy(first)
    replay.sample(64).obs[:] = -2
    assert (first.obs == kept.obs).all() and replay.sample(64).obs.min() >= 0


def test_a_copy_is_a_buffer_of_its_own():
    replay = buffer(8, priority=PLAIN)
    for first in (0, 10, 20):
        replay.add(episode(3, first), [1, 2, 3])
    twin, before = copy.deepcopy(replay), content(replay)
    assert content(twin) == before
    twin.add(episode(7, 50))
    assert twin.sample(50).obs.min() >= 50 and content(replay) == before


def test_on_an_empty_buffer_sample_raises_and_batches_waits():
    replay = buffer()
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1)
    batches = replay.batches(4)
    assert batches.get(0.01) is None
    threading.Timer(0.1, replay.add, [episode(1, first=7)]).start()
    assert next(batches).obs.ravel().tolist() == [7] * 4


def test_masks_are_bernoulli_given_one_set_bit():
    replay = buffer(8001, masks=Masks(3, 0.25))
    replay.add(episode(8000))
    codes = replay.get(replay.keys()).extra["mask"] @ [1, 2, 4]
    assert_follows(codes, [0] + [0.25 ** code.bit_count() * 0.75 ** (3 - code.bit_count()) for code in range(1, 8)])


def test_demonstrations_are_never_evicted_and_hold_their_share():
    replay = ReplayBuffer(LINE, ACTION, 10, demo_share=0.25, seed=0)
    for _ in range(3):
        replay.add(episode(900, first=-1000), demo=True)
    for _ in range(20):
        replay.add(episode(4))
    assert replay.stats()["demonstrations"] == 2700 and len(replay) == 2708
    assert [(replay.sample(16).obs < 0).sum() for _ in range(5)] == [4] * 5
