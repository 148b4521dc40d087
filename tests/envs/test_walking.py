"""The curriculum for EnvPool's Go1, against the terms that the env itself reports."""

import numpy as np
from numpy.testing import assert_allclose

from distreplay.envs.simulators.envpool import Pool
from distreplay.envs.tasks import walking


def test_the_assisted_reward_reads_what_the_env_scores_and_fades_to_its_own():
    env = walking.EasierWalking(Pool("Go1JoystickFlatTerrain-v1", 1))
    env.reset(seed=0)
    for action in np.random.default_rng(0).normal(0, 0.1, (20, 1, 12)):
        obs, reward, _, _, info = env.step(action)
        state = obs["privileged_state"]
        error = np.square(state[:, walking.VELOCITY] - state[:, walking.COMMAND]).sum()
        assert_allclose(np.exp(-error / 0.25), info["reward_tracking_lin_vel"], rtol=1e-5)
        error = np.square(state[:, walking.TURN] - state[:, walking.COMMANDED_TURN])
        assert_allclose(0.5 * np.exp(-error / 0.25), info["reward_tracking_ang_vel"], rtol=1e-5)
        error = (state[:, walking.JOINTS].reshape(4, 3) ** 2 * [1, 1, 0.1]).sum()
        assert_allclose(0.5 * np.exp(-error), info["reward_pose"], rtol=1e-5)
        assert_allclose(walking.easier_reward(state, info, 0.0), reward, atol=1e-6)

    env.assist = 0.5
    obs, reward, _, _, info = env.step(np.zeros((1, 12)))
    assert_allclose(reward, walking.easier_reward(obs["privileged_state"], info, 0.5), rtol=1e-6)
    env.close()


def test_only_a_diagonal_pair_in_a_short_swing_is_a_trot():
    standing, trot, early, held, pace, jump = state = np.zeros((6, 123))
    standing[walking.CONTACTS] = 1
    pace[walking.CONTACTS] = 1, 0, 1, 0
    for row in (trot, early, held):
        row[walking.CONTACTS] = 1, 0, 0, 1
    for row, seconds in [(trot, 0.1), (early, 0.02), (held, 1.0), (pace, 0.1), (jump, 0.1)]:
        row[walking.AIR_SECONDS] = seconds * (1 - row[walking.CONTACTS])
    assert_allclose(walking.trotting(state), [0, 1, 0.25, 0, 0, 0])


def test_progress_is_the_share_of_the_commanded_velocity():
    state = np.zeros((4, 123))
    state[:, walking.COMMAND] = 1.2, 0.9
    state[:, walking.VELOCITY] = np.outer([0, 0.5, 1, -3], [1.2, 0.9])
    assert_allclose(walking.progress(state), [0, 0.5, 1, -1], atol=1e-12)
