import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.support.buffers import ACTION, LINE, buffer


class Counting(gymnasium.Env):
    """0, 1, … up to `length`, always in the same array."""

    observation_space, action_space = LINE, ACTION

    def __init__(self, length=2):
        self.length, self.obs = length, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, float(self.obs[0]), False, self.obs[0] == self.length, {"cost": 10 * float(self.obs[0])}


class Copying(gymnasium.ObservationWrapper):
    """Gymnasium's frame stacks and final observations keep the env's own array."""

    def observation(self, observation):
        return observation.copy()


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_no_transition_crosses_a_reset(mode):
    envs = SyncVectorEnv([lambda n=n: Copying(Counting(n)) for n in (2, 3)], copy=False, autoreset_mode=mode)
    replay = buffer(info={"cost": float})
    writer = replay.writer(envs)
    writer.reset(envs.reset()[0])
    for _ in range(12):
        action = np.zeros(2, int)
        step = envs.step(action)
        writer.step(action, *step)
        if mode is AutoresetMode.DISABLED and step[3].any():
            ended = step[3].copy()
            writer.reset(envs.reset(options={"reset_mask": ended})[0], ended)
    batch = replay.get(replay.keys())
    assert len(batch) == (17 if mode is AutoresetMode.NEXT_STEP else 24)
    assert (batch.next_obs == batch.obs + 1).all() and (batch.reward == batch.next_obs[:, 0]).all()
    assert (batch.info["cost"] == 10 * batch.reward).all() and (batch.discount > 0).all()


@pytest.mark.parametrize("piece_steps", [1, 4, 1000])
def test_an_endless_episode_goes_on_in_pieces_with_whole_windows_and_stacks(piece_steps):
    env = gymnasium.wrappers.FrameStackObservation(Copying(Counting(-1)), 3)
    replay = buffer(80, obs=env.observation_space, shards=2, frame_stack=3, n_step=3, gamma=1)
    writer = replay.writer(env, piece_steps=piece_steps)
    writer.reset(env.reset()[0])
    for _ in range(300):
        writer.step(0, *env.step(0))
    batch = replay.get(replay.keys())
    assert batch.step.max() > 280 and len(set(batch.step)) == len(batch) >= 12
    assert (batch.obs[:, :, 0] == batch.step[:, None] + [-2, -1, 0]).all()
    assert (batch.reward == 3 * batch.step + 6).all() and not batch.truncated.any()
    with pytest.raises(ValueError, match="window=4"):
        replay.sample_windows(1, 4)
    with pytest.raises(ValueError, match="whole_episodes"):
        replay.sample_episodes(1)
    writer.flush()
    assert replay.get(replay.keys()).step.max() == 299


def test_pieces_read_back_as_one_episode():
    env, replay = Counting(30), buffer(200, shards=3, n_step=2)
    writer = replay.writer(piece_steps=4)
    writer.reset(env.reset()[0])
    for _ in range(30):
        writer.step(0, *env.step(0))
    (whole,) = replay.episodes()
    assert whole.obs.ravel().tolist() == list(range(31)) and not whole.continues


def test_an_endless_episode_is_refused_where_whole_ones_are_needed():
    env, writer = Counting(-1), buffer(10, whole_episodes=True).writer()
    writer.reset(env.reset()[0])
    with pytest.raises(ValueError, match=r"at least 10 steps.*holds 10"):
        for _ in range(20):
            writer.step(0, *env.step(0))


def test_a_missing_or_reshaped_info_entry_is_named():
    writer = buffer(info={"cost": float}).writer()
    writer.reset([0])
    with pytest.raises(ValueError, match=r"info\['cost'\].*only \['price'\]"):
        writer.step(0, [1], 0, False, False, {"price": 1})
    writer.reset([0])
    with pytest.raises(ValueError, match=r"shape \(\).*shape \(2,\)"):
        writer.step(0, [1], 0, False, False, {"cost": [1, 2]})


@pytest.mark.parametrize("bad_step", range(5))
def test_a_refused_step_joins_no_strangers_and_spares_the_other_env(bad_step):
    envs, replay = SyncVectorEnv([lambda: Counting(4)] * 2), buffer(info={"cost": float})
    writer, errors = replay.writer(envs), 0
    writer.reset(envs.reset()[0])
    for t in range(9):
        *step, info = envs.step(np.zeros(2, int))
        info["_cost"] = np.array([t != bad_step, True])
        try:
            writer.step(np.zeros(2, int), *step, info)
        except ValueError:
            errors += 1
    batch = replay.get(replay.keys())
    assert (batch.next_obs == batch.obs + 1).all() and (batch.info["cost"] == 10 * batch.next_obs[:, 0]).all()
    assert errors == (bad_step < 4) and len(batch) >= 14
