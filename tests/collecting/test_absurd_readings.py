"""One absurd reading from a worker's or an evaluator's env costs a step, and no more."""

import numpy as np
import pytest

from distreplay.core.errors import RunError
from distreplay.datasets import read_dataset
from tests.support.envs import glitching as glitching_envs
from tests.support.runs import scores, summary, train

PLAIN = "env.id=tests.support.envs.glitching:Glitch"
VECTOR = "env.id=tests.support.envs.glitching:glitches env.vector=true workers.envs=3 env.kwargs.mode="
SHORT = "run.env_steps=100 replay.min_size=40 workers.random_steps=0 learner.updates_per_step=0.1 eval.envs=1"


@pytest.mark.parametrize(
    "options",
    [
        PLAIN,
        f"{PLAIN} env.kwargs.value=1e300 workers.envs=2 env.frame_stack=3",
        f"{PLAIN} env.kwargs.value=1e9 env.kwargs.dtype=float64 agent.normalize=true replay.n_step=3",
        f"{PLAIN} env.kwargs.where=reward env.kwargs.value=-1e300 workers.piece_steps=3",
        f"{VECTOR}NEXT_STEP env.frame_stack=2",
        f"{VECTOR}SAME_STEP",
        f"{VECTOR}DISABLED env.kwargs.where=reward",
        "env.id=tests.support.envs.glitching:game",
    ],
)
def test_an_absurd_reading_reaches_neither_the_replay_nor_the_policy_nor_a_score(tmp_path, caplog, options):
    if "game" in options:
        pytest.importorskip("pettingzoo")
    glitching_envs.ACTIONS.clear()
    faults = [1, 5, 6, 11, 12, 22]  # among them a first observation, two in a row, and an episode's last
    assert train(tmp_path, f"{options} {SHORT} env.kwargs.at={faults}") == 0

    episodes = list(read_dataset(tmp_path))
    assert sum(map(len, episodes)) == summary(tmp_path)["env_steps"] == 100
    for episode in episodes:
        newest = episode.obs.reshape(len(episode.obs), -1)[:, -2:]
        assert np.all(np.diff(newest[:, 0]) == 1) and np.all(newest[:, 1] == 0.5)
        assert np.all(episode.reward == 1) and not episode.terminated
    assert np.all(np.abs(glitching_envs.ACTIONS) <= 1)
    assert all(0 < float(row["eval_return"]) <= 20 for row in scores(tmp_path))
    assert "(worker 0): " in caplog.text and "(evaluator): " in caplog.text and "which is absurd" in caplog.text


def test_the_episode_is_cut_before_the_reading_and_the_env_is_reset(tmp_path):
    assert train(tmp_path, f"{PLAIN} {SHORT} workers.envs=1 env.kwargs.at=[5]") == 0
    first, second = sorted(read_dataset(tmp_path), key=lambda episode: episode.obs[0, 0])[:2]
    assert first.obs[:, 0].tolist() == [1, 2, 3, 4]
    assert second.obs[:, 0].tolist() == list(range(6, 17))
    assert summary(tmp_path)["set_aside_steps"] == 1


def test_an_env_that_cannot_be_reset_alone_acts_on_its_last_sound_observation(tmp_path):
    """Its policy is nearly deterministic, so the same observation gives the same action."""
    glitching_envs.ACTIONS.clear()
    options = "agent.explore_noise=1e-9 workers.epsilon=0 workers.envs=1 env.kwargs.at=[5]"
    assert train(tmp_path, f"{VECTOR}NEXT_STEP {SHORT} {options}", "pendulum_td3") == 0
    first = min(read_dataset(tmp_path), key=lambda episode: episode.obs[0, 0])
    at = glitching_envs.ACTIONS.index(float(first.action[0, 0]))
    on_2, on_3, on_4, on_the_glitch, on_6 = glitching_envs.ACTIONS[at + 1 : at + 6]
    assert on_the_glitch == pytest.approx(on_4, abs=1e-6)
    assert len({round(action, 4) for action in (on_2, on_3, on_4, on_6)}) == 4


@pytest.mark.parametrize("options", [PLAIN, f"{PLAIN} env.kwargs.where=reward", f"{VECTOR}NEXT_STEP"])
def test_an_env_that_gives_them_all_the_time_is_an_error(tmp_path, options):
    with pytest.raises(RunError, match=r"is 3\.4e\+38, which is absurd.* all the time"):
        train(tmp_path, f"{options} workers.envs=1 env.kwargs.at=always")
