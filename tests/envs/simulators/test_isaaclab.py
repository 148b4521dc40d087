"""Isaac Lab's adapter, on the stand-in."""

import signal
import sys
from contextlib import closing, nullcontext

import numpy as np
import pytest

from distreplay.core.errors import InputError
from distreplay.envs.simulators.isaaclab import IsaacLab
from tests.support.fake_cuda import fake_cuda
from tests.support.runs import scores, summary, train
from tests.support.simulators import STAND_INS, Step, played, row, setup_of, stand_ins

TASK = "Isaac-Cartpole-v0"
DIRECT = "Isaac-Cartpole-Direct-v0"
CART = f"env.id=isaaclab:{TASK} env.action_bounds=[-1,1] env.kwargs.device=cpu workers.envs=3"
EXAMPLE = STAND_INS.parents[2] / "examples/simulators/isaaclab.yaml"


@pytest.fixture(params=[2, 3])
def release(request):
    with stand_ins(request.param):
        yield request.param


@pytest.fixture
def newest():
    with stand_ins(3):
        yield


def closed_envs(monkeypatch):
    from isaaclab.envs import Cart

    closed = []
    close = Cart.close
    monkeypatch.setattr(Cart, "close", lambda env: closed.append(env) or close(env))
    return closed


def with_history(overrides, steps, monkeypatch):
    """Return what a worker played, and each env's true steps with whether they timed out."""
    closed = closed_envs(monkeypatch)
    play = played(f"{CART} {overrides}", steps)
    by_env = [
        [
            (Step.of(*(row(x, env) for x in (obs, action, reward, next_obs, terminated))), bool(timed_out[env]))
            for obs, action, next_obs, reward, terminated, timed_out in closed[-1].history
        ]
        for env in range(3)
    ]
    return play, by_env


def whole_returns(steps):
    returns = [0.0]
    for step, timed_out in steps:
        returns[-1] += step.reward
        returns += [0.0] * (timed_out or step.terminated)
    return returns[:-1]


@pytest.mark.parametrize(("task", "device"), [(TASK, "cpu"), (DIRECT, "cpu"), (DIRECT, "cuda")])
def test_the_stored_steps_are_the_simulators_own(newest, task, device, monkeypatch):
    with fake_cuda() if device == "cuda" else nullcontext():
        options = f"env.id=isaaclab:{task} env.kwargs.device={device} workers.device={device}"
        play, by_env = with_history(options, 90, monkeypatch)
    true = [pair for steps in by_env for pair in steps]
    assert play.stored == sorted(step for step, _ in true)
    assert sum(step.terminated for step, _ in true) > 1 and sum(timed_out for _, timed_out in true) > 3
    assert np.abs(play.actions).max() <= 1


@pytest.mark.parametrize("task", [TASK, DIRECT])
def test_with_no_last_observation_the_step_at_a_time_out_is_left_out_and_still_scored(task, monkeypatch):
    with stand_ins(2):
        play, by_env = with_history(f"env.id=isaaclab:{task}", 120, monkeypatch)
    kept = [step for steps in by_env for step, timed_out in steps if step.terminated or not timed_out]
    expected = [step._replace(next_obs=step.obs) if step.terminated else step for step in kept]
    assert len(play.stored) == 120 and len(expected) - 120 < 3  # the last call may bring more than the lease takes
    assert all(step in expected for step in play.stored) and len(set(map(str, play.stored))) == 120
    assert sum(map(len, by_env)) > 125 and any(step.terminated for step in play.stored)
    returns = np.concatenate([whole_returns(steps) for steps in by_env])
    assert len(returns) - 5 <= len(play.outcomes) and play.outcomes["length"].max() == (7 if task == TASK else 6)
    assert all(np.isclose(returns, score).any() for score in play.outcomes["score"])


def test_the_time_out_of_a_finite_horizon_is_a_termination(release, monkeypatch):
    play, by_env = with_history("env.kwargs.is_finite_horizon=true", 60, monkeypatch)
    ends = sum(step.terminated or timed_out for steps in by_env for step, timed_out in steps)
    assert len(play.stored) == 60 and sum(step.terminated for step in play.stored) == ends >= 6


def test_the_app_starts_once_and_takes_neither_the_signals_nor_the_command_line(release, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["distreplay", "train", "--help"])
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    for _ in range(2):
        first = IsaacLab(TASK, 2, device="cpu", app={"enable_cameras": True})
        with pytest.raises(InputError, match="one env in a process"):
            IsaacLab(TASK, 1, device="cpu")
        first.close()
    from isaaclab import app

    assert app.launches == [({"headless": True, "device": "cpu", "enable_cameras": True}, ["distreplay"])]
    assert not app.closed and len(sys.argv) == 3
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_kwargs_reach_the_cfg(newest):
    changes = {"events": {"reset": {"params": {"position_range": [0.25, 0.25]}}}, "sim.dt": 0.01}
    with closing(IsaacLab(TASK, 2, device="cpu", overrides=["physics=newton"], **changes)) as env:
        cfg = env.attribute_owners[0].cfg
        assert env.reset(seed=0)[0]["policy"][:, 0].tolist() == [0.25, 0.25]
    assert (cfg.events.reset.params["position_range"], cfg.overrides) == ((0.25, 0.25), ["physics=newton"])
    assert env.max_episode_steps == 35


def test_any_time_limit_survives_the_rounding_to_seconds(newest):
    for limit in range(3, 60):
        with closing(IsaacLab(TASK, 1, max_episode_steps=limit, device="cpu")) as env:
            assert env.max_episode_steps == limit


@pytest.mark.parametrize(("task", "length"), [(TASK, 7), (DIRECT, 6)])
def test_first_time_outs_are_staggered_and_only_whole_episodes_are_scored(release, task, length, monkeypatch):
    closed = closed_envs(monkeypatch)
    still = "env.action_bounds=[-0.01,0.01] workers.envs=7 workers.stagger=true"
    play = played(f"{CART} env.id=isaaclab:{task} {still}", 140)
    assert set(play.outcomes["length"]) == {length}
    assert max(int(timed_out.sum()) for *_, timed_out in closed[-1].history) <= 3


def test_evaluations_get_their_turns_though_every_episode_ends_in_a_step_that_is_left_out(tmp_path):
    with stand_ins(2):
        train(tmp_path, f"{CART} env.action_bounds=[-0.01,0.01] eval.every_steps=60 run.env_steps=200")
    assert len(scores(tmp_path)) >= 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.action_bounds=null", r"-inf to inf\. Set env.action_bounds"),
        ("env.id=isaaclab:Isaac-Cartpol-v0", f"not one of the tasks of Isaac Lab. Did you mean {TASK}"),
        ("env.id=isaaclab:Pendulum-v1", "not one of the tasks of Isaac Lab"),
        ("env.id=isaaclab:my_tasks:Mine-v0", "names the module my_tasks, which cannot be imported"),
        ("env.kwargs.events.rest.params=1", "has no 'rest' there. Did you mean reset"),
        ("env.kwargs.sim.dt=short", "must be like its default, 0.05"),
        ("env.kwargs.scene.num_envs=9", "set by the run, from workers.envs"),
        ("env.kwargs.device=cuda", "has no GPU. Set workers.device=cuda"),
        ("env.kwargs.overrides=physics", "overrides is a list"),
        ("env.max_episode_steps=1", "would leave nothing to store"),
    ],
)
def test_bad_settings_are_refused(release, overrides, message):
    with pytest.raises(InputError, match=message):
        setup_of(f"{CART} {overrides}")


def test_another_version_is_refused(newest, monkeypatch):
    monkeypatch.setitem(sys.modules, "isaaclab_tasks", None)  # Isaac Lab 1 calls it omni.isaac.lab_tasks
    with pytest.raises(InputError, match=r"of another version.*Install Isaac Lab 2 or 3"):
        setup_of(CART)


def test_the_example_trains_and_is_scored_on_one_env(release, tmp_path):
    small = "env.kwargs.device=cpu workers.envs=4 run.track=[log/Episode_Reward/centred,log/Episode_Termination/any]"
    assert train(tmp_path / "run", small, preset=EXAMPLE) == 0
    from isaaclab.envs import Cart

    assert Cart.built == 1
    assert (summary(tmp_path / "run")["env_steps"], summary(tmp_path / "run")["lost_steps"]) == (300, 0)
    assert len(scores(tmp_path / "run")) >= 3
