"""`distreplay init` writes a config that trains, and in which every setting has an effect."""

import re

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces

from distreplay.config.schema import load_config
from distreplay.runtime.starter import starter_config
from distreplay.runtime.starter.sizes import Sizes, scaled
from tests.support.cli import run_cli
from tests.support.fake_cuda import fake_cuda
from tests.support.runs import settings, summary
from tests.support.simulators import stand_ins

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


def privileged(discrete=False):
    obs = spaces.Dict(state=spaces.Box(-1, 1, (3,)), privileged_state=spaces.Box(-1, 1, (5,)))
    return Sampled(obs, spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,)))


def init(env, folder, overrides=""):
    done = run_cli("init", env, *overrides.split(), cwd=folder)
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


XQC = Sizes(batch_size=128, updates_per_step=2, env_steps=1_000_000, every_steps=20_000)


def for_envs(envs, **options):
    return scaled(XQC, envs=envs, **{"row_bytes": 400, "images": False, "episode": 1000, "whole": False} | options)


@pytest.mark.parametrize(("envs", "batch_size", "each_step"), [(1, 128, 2), (1024, 2048, 2), (4096, 8192, 8)])
def test_thousands_of_envs_get_the_sizes_of_flash_sac_and_fast_sac(envs, batch_size, each_step):
    sizes = for_envs(envs)
    assert sizes.batch_size == batch_size and round(sizes.updates_per_step * envs) == each_step


@pytest.mark.parametrize("options", [{}, {"images": True, "row_bytes": 84 * 84 * 9}, {"whole": True}])
def test_sizes_move_one_way_with_the_envs_and_fit_each_other(options):
    last = for_envs(1, **options)
    for envs in (16, 17, 24, 32, 100, 256, 1000, 4096, 50_000):
        sizes = for_envs(envs, **options)
        assert sizes.batch_size >= last.batch_size and sizes.updates_per_step <= last.updates_per_step
        assert sizes.batch_size * sizes.updates_per_step >= 3.9
        assert max(sizes.batch_size, 9 * envs) <= sizes.min_size <= sizes.capacity / 4
        assert 2 * envs <= sizes.every_steps <= sizes.env_steps / 40 and sizes.env_steps >= last.env_steps
        last = sizes


@pytest.mark.parametrize(
    ("env", "overrides", "batch_size"),
    [
        ("CartPole-v1", "env.vector=true workers.envs=1024", 2048),
        ("Pendulum-v1", "workers={count: 8, envs: 32}", 512),
        ("tests.support.envs.goals:Reach", "workers.envs=4096", 8192),
        ("distreplay/Dot-v0", "workers.envs=2048 env.kwargs.size=16 env.frame_stack=2", 512),
    ],
)
def test_a_config_for_many_envs_passes_the_checks_with_no_idle_setting(env, overrides, batch_size, caplog):
    words = re.split(r" (?=[\w.]+=)", overrides)
    text = yaml.safe_load(starter_config(env, words))
    config = load_config(text)
    assert config == load_config(text, words) and config.learner.batch_size == batch_size
    assert not caplog.records


@pytest.mark.parametrize("override", ["agent.lr=1", "workers.threads=2", "env.id=Other-v0", "workers.envs=0"])
def test_an_override_that_init_cannot_follow_is_refused(override, tmp_path):
    done = run_cli("init", "Pendulum-v1", override, cwd=tmp_path)
    assert done.returncode == 2 and override.partition("=")[0] in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("discrete", "agent"), [(False, "xqc"), (True, "sac")])
def test_privileged_leaves_get_an_agent_that_acts_without_them(discrete, agent, tmp_path):
    config = init(f"{__name__}:privileged", tmp_path, f"env.kwargs.discrete={discrete}")
    assert (config.agent.name, config.agent.critic_only) == (agent, ("privileged_state",))


def test_isaac_lab_gets_bounds_a_privileged_critic_and_rare_evaluations(tmp_path, caplog):
    with stand_ins():
        config = init("isaaclab:Isaac-Cartpole-v0", tmp_path, "env.kwargs.device=cpu")
        assert (config.env.action_bounds, config.agent.critic_only) == ((-1, 1), ("critic",))
        assert config.eval.episodes == config.workers.envs == 16 and not config.workers.on_learner
        train(tmp_path, "run.env_steps=400 eval.every_steps=400 eval.episodes=16")
    assert not caplog.records


@pytest.mark.parametrize("env", ["isaaclab:Isaac-Cartpole-v0", "maniskill:Slide-v1"])
def test_a_simulator_on_a_gpu_gets_many_envs_beside_the_learner(env):
    with stand_ins(), fake_cuda():
        config = load_config(yaml.safe_load(starter_config(env)))
    assert (config.workers.envs, config.learner.batch_size) == (1024, 2048)
    assert config.workers.on_learner and config.replay.on_learner


def test_success_does_not_end_an_episode_of_maniskill(tmp_path, caplog):
    with stand_ins():
        config = init("maniskill:Slide-v1", tmp_path)
        assert config.env.kwargs == {"ignore_terminations": True} and config.run.stop_metric == "success"
        train(tmp_path, "eval.envs=1")
    assert not caplog.records
