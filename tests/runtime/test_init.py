"""`distreplay init` writes a config that trains, and in which every setting has an effect."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from distreplay.config.schema import load_config
from tests.support.cli import run_cli
from tests.support.runs import settings, summary

SHORT = "runtime.mode=serial run.env_steps=80 eval.episodes=1 eval.confirm_episodes=1 eval.max_steps=5"


class Sampled(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def like_minatar():
    return Sampled(spaces.Box(0, 1, (10, 10, 4), bool), spaces.Discrete(3))


def like_minigrid():
    image = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    return Sampled(spaces.Dict(image=image, direction=spaces.Discrete(4), mission=spaces.Text(9)), spaces.Discrete(7))


def steered_on_a_grid():
    return Sampled(spaces.Box(0, 1, (10, 10, 4), bool), spaces.Box(-1, 1, (2,)))


def init(env, folder):
    done = run_cli("init", env, cwd=folder)
    assert done.returncode == 0, done.stderr
    return load_config(folder / "config.yaml")


def train(folder, overrides=""):
    done = run_cli("train", "config.yaml", *settings(folder / "run", f"{SHORT} {overrides}"), cwd=folder)
    assert done.returncode == 0 and summary(folder / "run")["updates"] > 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("env", "agent", "storage"),
    [("like_minatar", "btr", {}), ("like_minigrid", "btr", {"mission": "drop"}), ("steered_on_a_grid", "xqc", {})],
)
def test_a_grid_gets_convolutions_and_no_shift(env, agent, storage, tmp_path, caplog):
    config = init(f"{__name__}:{env}", tmp_path)
    assert (config.agent.name, config.replay.storage) == (agent, storage)
    assert not config.agent.augment and not config.agent.normalize
    assert "convolutions" in train(tmp_path).stdout
    assert not caplog.records


@pytest.mark.parametrize(
    ("env", "residual", "recompute"), [("Reach", False, False), ("Crashing", True, False), ("with_bonus", False, True)]
)
def test_hindsight_gets_the_reward_option_that_the_env_needs(env, residual, recompute, tmp_path):
    hindsight = init(f"tests.support.envs.goals:{env}", tmp_path).replay.hindsight
    assert (hindsight.residual, hindsight.recompute) == (residual, recompute)


def test_a_mujoco_task_gets_the_settings_of_the_preset(tmp_path):
    pytest.importorskip("mujoco")
    config, preset = init("Hopper-v5", tmp_path), load_config("hopper_xqc")
    assert (config.agent, config.learner) == (preset.agent, preset.learner)
    assert (config.replay.n_step, config.replay.gamma) == (preset.replay.n_step, preset.replay.gamma)


def test_xqc_looks_a_fifth_of_a_short_episode_ahead(tmp_path):
    assert init("Pendulum-v1", tmp_path).replay.gamma == 1 - 5 / 200


def test_parking_trains_with_residual(tmp_path):
    pytest.importorskip("highway_env")
    assert init("highway_env:parking-v0", tmp_path).replay.hindsight.residual
    train(tmp_path, "workers.envs=1 env.max_episode_steps=20")
