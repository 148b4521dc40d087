"""The running return of drawn steps, against a plain loop over each episode."""

import numpy as np
import pytest

from distreplay import Episode, ReplayBuffer, RewardClip
from tests.support.buffers import ACTION, LINE

GAMMA = 0.9


def plain_running_returns(rewards, low=-np.inf, high=np.inf):
    total = 0.0
    found = []
    for reward in rewards:
        total = GAMMA * total + min(max(reward, low), high)
        found.append(total)
    return found


def episode_of(rewards):
    obs = np.zeros((len(rewards) + 1, 1), np.float32)
    return Episode(obs=obs, action=np.zeros(len(rewards), int), reward=rewards, terminated=False)


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "shards": 3}, {"reward_clip": RewardClip(-1, 0.5)}])
@pytest.mark.parametrize("capacity", [1000, 90])
def test_it_goes_on_from_piece_to_piece_and_starts_anew_with_each_episode(options, capacity):
    rng = np.random.default_rng(0)
    replay = ReplayBuffer(LINE, ACTION, capacity, gamma=GAMMA, running_return=True, seed=0, **options)
    clip = options.get("reward_clip")
    bounds = (clip.low, clip.high) if clip else ()
    writer = replay.writer(piece_steps=4)
    right = []  # by observation, which counts all steps
    for length in (1, 30, 4, 5, 57):
        rewards = rng.normal(size=length).astype(np.float32)
        writer.reset(np.float32([len(right)]))
        for step, reward in enumerate(rewards, 1):
            writer.step(0, np.float32([len(right) + step]), reward, False, step == length)
        right += plain_running_returns(rewards, *bounds)
    batch = replay.sample(2000)
    steps = batch.obs[:, 0].astype(int)
    assert len(set(steps)) == len(replay)
    assert np.allclose(batch.extra["running_return"], np.take(right, steps), atol=1e-5)


def test_it_is_the_same_after_a_load_and_for_demonstrations(tmp_path):
    rewards = np.random.default_rng(0).normal(size=1500).astype(np.float32)
    replay = ReplayBuffer(LINE, ACTION, gamma=GAMMA, running_return=True, demo_share=0.5)
    for _ in range(2):  # the demonstrations' store grows
        replay.add(episode_of(rewards), demo=True)
    writer = replay.writer(piece_steps=3)
    writer.reset(np.float32([0]))
    for step, reward in enumerate(rewards[:50], 1):
        writer.step(0, np.float32([0]), reward, step == 50, False)
    replay.save(tmp_path / "saved")
    for drawn_from in (replay, ReplayBuffer.load(tmp_path / "saved", shards=2)):
        batch = drawn_from.sample(500)
        right = np.take(plain_running_returns(rewards), batch.step)
        assert np.allclose(batch.extra["running_return"], right, atol=1e-5)
