"""MuJoCo Playground itself, on a CPU. `make test-simulators` installs it. No test lets it clone anything."""

import subprocess
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from distreplay.core.errors import InputError
from distreplay.envs.rendering import use_headless_defaults
from distreplay.envs.simulators.playground import Playground
from tests.support.runs import summary, train
from tests.support.simulators import Step, played, setup_of

if find_spec("mujoco_playground"):
    use_headless_defaults()

    import jax
    import jax.numpy as jnp
    from ml_collections import config_dict
    from mujoco_playground import State, dm_control_suite, registry
    from mujoco_playground._src import mjx_env
else:
    pytest.skip("`make test-simulators` runs it", allow_module_level=True)

WALK = "env.id=playground:Walk workers.envs=3"


class Walk:
    """A task with no physics, which compiles at once. It ends beyond ±1, and turns NaN at step `breaks_at`."""

    action_size = 1
    dt = 0.1

    def __init__(self, config, config_overrides=None):
        self._config = config.lock()
        self._mjx_model = {"gain": jnp.ones(())}
        self._pay = config.pay

    @property
    def mjx_model(self):
        return self._mjx_model

    def reset(self, key):
        position = jax.random.uniform(key, minval=self._config.start.range[0], maxval=self._config.start.range[1])
        return self._state(position, 0)

    def step(self, state, action):
        count = state.info["count"] + 1
        position = state.data + self._config.stride * self.mjx_model["gain"] * action[0]
        return self._state(jnp.where(count == self._config.breaks_at, jnp.nan, position), count)

    def _state(self, position, count):
        obs = {"state": position[None], "privileged_state": jnp.stack([position, count])}
        done = (jnp.abs(position) > 1) | jnp.isnan(position)
        reward = self._pay * position * (1 if self._config.sign > 0 else -1)
        return State(
            position, obs, reward, done.astype(float), {"success": jnp.heaviside(position - 1, 0.0)}, {"count": count}
        )


def walk_config():
    start = config_dict.create(range=[-0.5, 0.5])
    return config_dict.create(episode_length=6, action_repeat=1, stride=0.6, pay=1.0, sign=1, breaks_at=-1, start=start)


@pytest.fixture(autouse=True)
def no_clones(monkeypatch, tmp_path):
    def fail(*args):
        raise subprocess.CalledProcessError(128, ["git", "clone"])

    monkeypatch.setattr(mjx_env, "_clone_with_progress", fail)
    monkeypatch.setattr(mjx_env, "EXTERNAL_DEPS_PATH", tmp_path)
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "menagerie")
    dm_control_suite.register_environment("Walk", Walk, walk_config)


def plain_steps(task, play, limit, repeats=1):
    """The steps of a plain loop over one env at a time, with the seed and the actions of a worker."""
    reset, step = jax.jit(task.reset), jax.jit(task.step)
    steps = []
    for env in range(play.actions.shape[1]):
        key = jax.random.fold_in(jax.random.PRNGKey(play.seed), env)
        episode = length = 0
        state = reset(jax.random.fold_in(key, episode))
        for action in play.actions[:, env]:
            obs, reward, done = state.obs, 0, False
            for _ in range(repeats):
                state = step(state, action)
                reward, done = reward + state.reward, done or bool(state.done)
            steps.append(Step.of(obs, action, reward, state.obs, done))
            length += 1
            if done or length == limit:
                episode, length = episode + 1, 0
                state = reset(jax.random.fold_in(key, episode))
    return steps


def assert_close(stored, plain):
    assert len(stored) == len(plain)
    for one, other in zip(*(sorted(steps, key=lambda step: step.action) for steps in (stored, plain)), strict=True):
        assert np.hstack(one) == pytest.approx(np.hstack(other), abs=1e-5)


def test_the_stored_steps_of_a_dm_control_task_are_those_of_a_plain_loop():
    play = played("env.id=playground:CartpoleSwingup env.max_episode_steps=9 workers.envs=3", 90)
    assert_close(play.stored, plain_steps(registry.load("CartpoleSwingup", config_overrides={"impl": "jax"}), play, 9))
    assert play.outcomes["length"].tolist() == [9] * 9


@pytest.mark.parametrize("repeats", [1, 2])
def test_so_are_those_of_a_task_whose_envs_end_at_different_times(repeats):
    play = played(f"{WALK} env.kwargs.action_repeat={repeats}", 150)
    assert_close(play.stored, plain_steps(Walk(walk_config()), play, 6 // repeats, repeats))
    assert 0 < play.outcomes["success"].sum() < sum(step.terminated for step in play.stored) < len(play.outcomes)


def test_mujoco_warp_which_a_gpu_takes_resets_one_env_and_plays_on_in_the_others():
    played_by = {}
    for impl in ("warp", "jax"):
        with closing(Playground("CartpoleSwingup", 3, impl=impl)) as env:
            env.reset(seed=0)
            env.step(torch.ones(3, 1))
            env.reset(options={"reset_mask": np.array([False, True, False])})
            played_by[impl] = env.step(torch.ones(3, 1))[0].numpy()
    assert played_by["warp"] == pytest.approx(played_by["jax"], abs=1e-4)
    speeds = played_by["warp"][:, 3]
    assert speeds[1] < 0.7 * min(speeds[0], speeds[2])


def test_a_state_that_turns_nan_costs_its_step_and_not_the_run():
    play = played(f"{WALK} env.kwargs.breaks_at=6 env.kwargs.stride=0.01", 45)
    assert len(play.stored) == 45 and {step.next_obs[1] for step in play.stored} == {1, 2, 3, 4, 5}


def test_scheduled_entries_take_effect_with_no_further_compilation():
    with closing(Playground("Walk", 2)) as env:
        (config,) = env.attribute_owners
        for level in (0.125, 0.25, 0.375):
            config["stride"] = level
            config["start"]["range"] = [level, level]
            assert env.reset()[0]["state"].tolist() == [[level]] * 2
            assert env.step(torch.ones(2, 1))[0]["state"].tolist() == [[2 * level]] * 2
        assert env._batch._step._cache_size() == env._batch._reset._cache_size() == 1


def test_each_env_has_its_own_model_from_the_randomizer(monkeypatch):
    def randomize(model, keys):
        return {"gain": jax.vmap(jax.random.uniform)(keys)}, {"gain": 0}

    monkeypatch.setattr(registry, "get_domain_randomizer", lambda name: randomize)
    with closing(Playground("Walk", 3, randomize=True, stride=1.0, start={"range": [0.0, 0.0]})) as env:
        gains = []
        for seed in (1, 1, 2):
            env.reset(seed=seed)
            gains.append(env.step(torch.ones(3, 1))[1].tolist())
    assert gains[0] == gains[1] and len({*gains[1], *gains[2]}) == 6


def test_an_observation_is_jaxs_own_memory():
    with closing(Playground("Walk", 2)) as env:
        obs, _ = env.reset(seed=0)
        assert obs["state"].data_ptr() == env._batch._state.obs["state"].unsafe_buffer_pointer()


def test_each_env_is_drawn_in_its_own_state():
    with closing(Playground("PointMass", 3, render_mode="rgb_array", rendered=2)) as env:
        env.reset(seed=0)
        first, second = env.render()
    assert first.shape == (240, 320, 3) and first.std() > 1 and (first != second).any()


def test_a_run_keeps_privileged_state_for_the_critics(tmp_path, capsys):
    assert train(tmp_path / "run", f"{WALK} env.schedule.stride.start=0.1 env.schedule.stride.end=0.6") == 0
    assert summary(tmp_path / "run")["env_steps"] == 300
    assert "privileged_state (2,) float32, only for critics" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.id=playground:CartpoleSwingUp", "Did you mean CartpoleSwingup"),
        ("env.id=playground:Go1JoystickFlatTerrain", "failed to clone"),
        ("env.kwargs.strid=1.0", "has no such entry. Did you mean stride"),
        ("env.kwargs.stride=far", "must be like its default, 0.6"),
        ("env.kwargs.action_repeat=0", "at least 1"),
        ("env.kwargs.randomize=true", "has no randomizer for Walk"),
        ("env.schedule.strid=0.1", "Did you mean stride"),
        ("env.schedule.pay=2.0", "sets pay, but the task fixes that"),
        ("env.schedule.sign=-1", "sets sign, but the task fixes that"),
        ("env.schedule.episode_length=9", "sets episode_length, but the task fixes that"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        setup_of(f"{WALK} {overrides}")
