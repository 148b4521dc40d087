"""`env.schedule` and `eval.env`."""

import json
import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import distreplay
from distreplay.checks.preflight import prepare
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.envs.attributes import Attributes
from distreplay.envs.schedule import Ramp, ramps_of
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.envs.levels import LENGTH, LEVELS, Level
from tests.support.runs import events, files, on_ray, pids, scores, settings, summary, train
from tests.support.workers import dqn_setup, first_snapshot, local_worker

PLAIN = f"{LEVELS}:Level"
RAMP = "env.schedule.level={start: 1, end: 3, steps: 200}"
PASSES = "tests.support.envs.levels:Passes"
SHORT = "workers.envs=1 run.env_steps=100 eval.every_steps=50 replay.min_size=90 replay.n_step=1 learner.compile=false"


def run(folder, overrides, **options):
    return train(folder, f"{SHORT} {overrides}", "cartpole_dqn", **options)


def levels_scored(folder):
    return {float(row["eval_return"]) / LENGTH for row in scores(folder)}


@pytest.mark.parametrize(
    "env",
    [
        PLAIN,
        f"{PLAIN} env.wrappers=[{PASSES}] env.max_episode_steps=4",
        f"{LEVELS}:Levels env.vector=true env.wrappers=[gymnasium.vector:VectorWrapper]",
        f"{LEVELS}:in_turn env.vector=true",
        f"{LEVELS}:in_processes env.vector=true",
        f"{LEVELS}:wrapped_pair",
    ],
)
def test_a_late_worker_follows_the_runs_steps_from_its_first_reset(env):
    setup = dqn_setup(f"{env} {RAMP} workers.envs=2")
    rows = 2 * setup.env.team_size
    worker, replay = local_worker(setup, env_steps=100)
    worker.collect(Lease(3 * rows, 100, 60), first_snapshot(setup))
    worker.collect(Lease(rows, 5000, 60))
    worker.finish()
    worker.close()
    steps = replay.get(replay.keys())
    expected = [2 + turn * rows / 100 for turn in range(3)] + [3]
    np.testing.assert_allclose(np.sort(steps.next_obs[:, 0]), np.repeat(expected, rows), rtol=1e-6)
    assert (steps.obs[:, 1] == 2).all()


def test_ramps_take_their_shapes():
    def at_a_quarter(**entry):
        return Ramp.of("x", {"steps": 100, **entry}).at(25, None).tolist()

    assert at_a_quarter(start=[0, 0], end=[-4, 8]) == [-1, 2]
    assert at_a_quarter(start=-1, end=-16, shape="exponential") == pytest.approx(-2)
    assert at_a_quarter(start=0, end=2, shape="cosine") == pytest.approx(1 - 0.5**0.5)


def test_attributes_keep_their_forms_and_are_put_back():
    env = Level()
    env.weights = torch.zeros(3)
    attributes = Attributes.of_stacks([[env]], "Level")
    ends = {"cfg.range": [-2, 2], "cfg.params.mass": 4, "obstacles": 6, "share": 1, "gains": [2, 4], "weights": 4}
    ramps = {name: {"start": np.multiply(end, 0).tolist(), "end": end, "steps": 4} for name, end in ends.items()}
    attributes.set(ramps_of(ramps | {"gains.2.0": 7}), 1)
    assert (env.cfg.range, env.cfg.params["mass"], env.share) == ((-0.5, 0.5), 1.0, 0.25)
    assert (env.obstacles, type(env.obstacles)) == (2, int)
    assert (env.gains.tolist(), env.gains.dtype) == ([[0.5, 1], [0.5, 1], [7, 1]], np.float32)
    assert torch.equal(env.weights, torch.ones(3))
    attributes.set({})
    assert (env.cfg, env.obstacles, env.gains.any()) == (Level().cfg, 1, False)


def test_a_dotted_name_is_one_entry_however_it_is_written():
    written = {"cfg.range": {"start": [0, 0], "end": [1, 1]}, "cfg": {"params": {"start": {"start": 0, "end": 1}}}}
    config = {"env": {"id": "x", "schedule": written | {"level": 2}}, "agent": {"name": "dqn"}}
    overrides = ["env.schedule.cfg.range.end=[-2, 2]", "env.schedule.level=null", "run.env_steps=70"]
    assert load_config(config, overrides).resolved().env.schedule == {
        "cfg.range": {"start": [0, 0], "end": [-2, 2], "steps": 70},
        "cfg.params.start": {"start": 0, "end": 1, "steps": 70},
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.schedule.levle=1", "neither .* nor a wrapper has an attribute 'levle'. Did you mean level"),
        ("env.schedule.size=1 env.frame_stack=2", "has an attribute 'size'"),
        ("env.schedule.cfg.params.mas=1", "cfg.params of .* has no 'mas'. Did you mean mass"),
        (f"{LEVELS}:in_processes env.vector=true env.schedule.levle=1", "Did you mean level"),
        ("env.schedule.cfg.params=1", "Name one of its keys"),
        ("env.schedule.name=1", "only numbers"),
        ("env.schedule.reset=1", "only numbers"),
        ("env.schedule.fixed=2", "cannot be set"),
        ("env.schedule.cfg.range.0=2", "cannot be set"),
        ("env.schedule.cfg.range=2", "gives one number, but .* holds 2 numbers"),
        ("env.schedule.level=[1, 2]", "gives 2 numbers, but .* holds one number"),
        ("env.schedule.level={start: 0}", "end is missing"),
        ("env.schedule.level={start: 0, end: 1, step: 5}", "Did you mean steps"),
        ("env.schedule.level={start: 0, end: 1, steps: 0}", "steps must be at least 1"),
        ("env.schedule.level={start: 0, end: [1, 2]}", "as many numbers"),
        ("env.schedule.level={start: 0, end: 1, shape: exponential}", "neither touch nor cross 0"),
        ("env.schedule.level={start: 0, end: .inf}", "finite number"),
        ("env.schedule.level=[[1], [2, 3]]", "finite number"),
        ("env.schedule.level=hard", "finite number"),
        ("env.schedule.level=true", "finite number"),
        ("eval.env.schedule.levle=1", "eval.env.schedule.levle is set"),
        ("eval.env.kwrgs.level=1", "eval.env: .*Did you mean env.kwargs"),
        ("eval.env.kwargs.levle=1", "Did you mean level"),
        ("eval.env.kwargs.size=3", "eval.env changes the observation"),
        ("eval.env.frame_stack=2", "eval.env changes the observation"),
        ("eval.env.exclusive=true", "cannot differ"),
        ("eval.env.wrappers=[gymnasium.wrappers:NormalizeReward]", "NormalizeReward"),
    ],
)
def test_bad_input_is_refused_before_the_run(overrides, message):
    with pytest.raises(InputError, match=message):
        dqn_setup(f"{PLAIN} {overrides}")


@pytest.mark.parametrize(
    ("overrides", "level"),
    [
        ("", 3),
        ("eval.env.max_episode_steps=9", 3),
        ("eval.env.schedule.level=7", 7),
        ("eval.env.schedule.level=null", 0),
        ("eval.env.schedule={}", 0),
        ("eval.env.kwargs.level=0.0", 0),
        ("eval.env.kwargs.difficulty=5", 5),
        (f"env.wrappers=[{PASSES}] env.schedule.bonus=1 eval.env.wrappers=[]", 3),
    ],
)
def test_evaluations_have_the_last_level_unless_eval_env_says(overrides, level):
    setup = dqn_setup(f"{PLAIN} {RAMP} {overrides}")
    with closing(setup.eval_env.open("test", 1)) as envs:
        envs.reset([0])
        assert envs.obs["obs"].tolist() == [[level, level]]


def test_a_run_draws_the_curve_and_resumes_at_its_level(tmp_path):
    run(
        tmp_path,
        f"{PLAIN} env.schedule.level={{start: 1, end: 3}} env.schedule.cfg.range=[-1, 2] run.env_steps=200",
        callbacks=[lambda event: event["event"] == "eval"],
    )
    stopped_at = summary(tmp_path)["env_steps"]
    assert 0 < stopped_at < 200
    launch.resume(tmp_path, ["run.env_steps=300"])

    curves = events(tmp_path)
    points = {point.step: point.value for point in curves.Scalars("schedule/level")}
    assert {stopped_at, 300} <= points.keys()
    assert points == pytest.approx({step: min(1 + step / 100, 3) for step in points})
    assert curves.Scalars("schedule/cfg.range/1")[-1].value == 2
    assert levels_scored(tmp_path) == {3}
    assert summary(tmp_path)["test_return"] == 3 * LENGTH
    episodes = list(read_dataset(tmp_path))
    seen = np.sort(np.concatenate([episode.obs[1:, 0] for episode in episodes]))
    np.testing.assert_allclose(seen, np.minimum(1 + np.arange(300) / 100, 3), rtol=1e-6)
    assert min(episode.obs[0, 1] for episode in episodes if episode.obs[1, 0] >= 1 + stopped_at / 100) > 1


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_on_ray_a_worker_beside_the_learner_follows_and_so_does_its_replacement(tmp_path):
    lost = []

    def kill_once(event):
        if event["event"] == "eval" and event["env_steps"] >= 500 and not lost:
            lost.append(pids(tmp_path)["learner"])
            os.kill(lost[0], signal.SIGKILL)

    ramp = "env.schedule.level={start: 0, end: 30} run.env_steps=3000 eval.every_steps=250 learner.slack=8"
    overrides = f"{SHORT} {PLAIN} {ramp} workers.on_learner=true learner.updates_per_step=0.1"
    assert on_ray(tmp_path, overrides, "cartpole_dqn", [kill_once])["restarts"]
    assert levels_scored(tmp_path) == {30}
    episodes = list(read_dataset(tmp_path))
    assert max(episode.obs[-1, 0] for episode in episodes) > 29
    assert max(abs(episode.obs[1, 0] - episode.obs[0, 1]) for episode in episodes) < 3  # each reset was at its level


def test_envs_that_share_their_settings_keep_their_own_levels(tmp_path):
    run(tmp_path, f"{LEVELS}:Shared env.schedule.SETTINGS.level={{start: 1, end: 2, steps: 1000}}")
    assert levels_scored(tmp_path) == {2}
    assert events(tmp_path).Scalars("train/return")[-1].value < 1.1 * LENGTH


def test_eval_env_holds_in_every_evaluation_and_in_a_resume(tmp_path):
    run(tmp_path, f"{PLAIN} {RAMP} eval.env.kwargs.difficulty=4")
    assert levels_scored(tmp_path) == {4}
    assert summary(tmp_path)["test_return"] == 4 * LENGTH
    for overrides, level in (([], 4), (["env.kwargs.difficulty=6"], 6), (["env.schedule.level=8"], 8)):
        assert json.loads(run_cli("eval", tmp_path, *overrides).stdout)["eval_return"] == level * LENGTH

    before = files(tmp_path)
    with pytest.raises(InputError, match=r"eval\.env\.kwargs.*chosen by other scores"):
        launch.resume(tmp_path, ["eval.env.kwargs.difficulty=5"], same_task=True)
    with pytest.raises(InputError, match=r"env\.schedule\.level.*another task"):
        launch.resume(tmp_path, ["env.schedule.level.steps=500"])
    assert files(tmp_path).keys() == before.keys()


def test_a_resume_can_train_beyond_the_end_only_if_scores_stay_at_it(tmp_path):
    run(tmp_path, f"{PLAIN} {RAMP}")
    longer = ["run.env_steps=120", "env.schedule.level.end=9"]
    with pytest.raises(InputError, match=r"eval\.env\.schedule\.level: 3 → 9"):
        launch.resume(tmp_path, longer, same_task=True)
    launch.resume(tmp_path, [*longer, "eval.env.schedule.level=3"], same_task=True)
    assert levels_scored(tmp_path) == {3}
    assert events(tmp_path).Scalars("schedule/level")[-1].value == pytest.approx(1 + 8 * 120 / 200)


@pytest.mark.slow
def test_the_example_learns_only_with_its_curriculum(tmp_path):
    example = Path(__file__).parents[2] / "examples/curriculum/config.yaml"
    short = "runtime.mode=serial", "run.env_steps=5000"
    assert distreplay.train(example, *short, f"run.dir={tmp_path / 'a'}")["test_success"] > 0.9
    assert distreplay.train(example, *short, f"run.dir={tmp_path / 'b'}", "env.schedule=null")["test_success"] < 0.1


@pytest.mark.parametrize(
    "overrides",
    [
        "env.schedule.wind={start: 0, end: 1}",
        "env.schedule.radius={start: 0.9, end: 0.05} env.kwargs.from_info=true replay.info=[radius]",
        "env.schedule.radius=0.9",
    ],
)
def test_hindsight_takes_a_schedule_that_its_functions_agree_with(overrides):
    config = load_config("pendulum_sac", settings("unused", f"{LEVELS}:Target replay.hindsight={{}} {overrides}"))
    reward = prepare(config.resolved()).replay.hindsight.compute_reward
    assert reward(np.zeros(2), np.full(2, 0.5), {"radius": 0.9}) == (-1 if "wind" in overrides else 0)
