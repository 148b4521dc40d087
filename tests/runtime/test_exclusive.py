"""`env.exclusive`: the env is built once, takes no trial step, and evaluations take turns on it."""

import json
import os
import signal
from contextlib import closing

import pytest

from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.datasets import read_dataset
from distreplay.envs import exclusive
from distreplay.runtime import launch
from tests.support.cli import run_cli
from tests.support.envs.only import LENGTH, ONLY, logged
from tests.support.runs import events, on_ray, pids, scores, settings, summary, train

EVAL_LEVEL = 5
QUICK = (
    f"workers.envs=1 run.env_steps=120 eval.every_steps=30 eval.env.schedule.level={EVAL_LEVEL} learner.compile=false"
)
MANY = "env.vector=true workers.envs=4 workers.stagger=true run.env_steps=202 eval.every_steps=20"


def words(folder, env, overrides=""):
    return f"{QUICK} {ONLY}:{env} env.kwargs.folder={folder} eval.env.schedule.level={EVAL_LEVEL} {overrides}".strip()


def stored_and_taken(folder):
    """The steps in the replay, and those that the env took outside evaluations, each as its next observation."""
    episodes = list(read_dataset(folder / "run"))
    for episode in episodes:
        assert (episode.obs[:, 0] == episode.obs[0, 0]).all()
        assert episode.obs[:, 1].tolist() == list(range(len(episode) + 1))
        assert not episode.terminated
    stored = sorted(row for episode in episodes for row in episode.obs[1:].tolist())
    return stored, sorted(row for row in logged(folder, "step") if row[2] != EVAL_LEVEL)


def assert_whole_scores(run):
    assert {float(row["eval_return"]) for row in scores(run)} == {EVAL_LEVEL * LENGTH}
    assert summary(run)["test_return"] == EVAL_LEVEL * LENGTH
    assert {point.value for point in events(run).Scalars("train/return")} == {LENGTH}


def assert_lone_env_took_turns(folder):
    assert len(logged(folder, "built")) == len(logged(folder, "closed")) == 1
    stored, taken = stored_and_taken(folder)
    assert stored == taken
    assert [row[1] for row in stored] == [step % LENGTH + 1 for step in range(120)]
    assert [int(row["env_steps"]) for row in scores(folder / "run")] == [30, 60, 90, 120]
    assert_whole_scores(folder / "run")


def assert_many_envs_took_turns(folder):
    assert len(logged(folder, "built")) == 1
    stored, taken = stored_and_taken(folder)
    assert (len(stored), len(taken)) == (202, 204)  # the budget ends within a step of all four
    assert all(row in taken for row in stored)
    assert sum(row[1] == LENGTH for row in stored) >= 12
    assert len(scores(folder / "run")) >= 4
    assert_whole_scores(folder / "run")


def test_a_lone_env_is_never_interrupted_and_every_command_builds_it_once(tmp_path):
    run = tmp_path / "run"
    train(run, words(tmp_path, "robot", "eval.video=true"))
    assert_lone_env_took_turns(tmp_path)
    assert events(run).Tags()["images"]
    seeds = [seed for (seed,) in logged(tmp_path, "reset") if seed is not None]
    assert len(set(seeds)) == 2 + 2 + 4  # of the evaluations, of the test, and for each of the worker's turns

    launch.resume(run, ["run.env_steps=130"])
    assert json.loads(run_cli("eval", run).stdout)["eval_return"] == EVAL_LEVEL * LENGTH
    assert run_cli("collect", run, "--out", tmp_path / "data", "--episodes", 1).returncode == 0
    moves = logged(tmp_path, "reset"), logged(tmp_path, "step")
    assert run_cli("check", run / "config.yaml", "run.stop_metric=success", "run.track=[a]").returncode == 0
    assert (logged(tmp_path, "reset"), logged(tmp_path, "step")) == moves
    assert len(logged(tmp_path, "built")) == len(logged(tmp_path, "closed")) == 5


def test_many_envs_finish_an_episode_between_turns(tmp_path):
    train(tmp_path / "run", words(tmp_path, "Simulator", MANY))
    assert_many_envs_took_turns(tmp_path)


def test_episodes_that_never_end_are_cut_for_a_turn(tmp_path):
    train(tmp_path / "run", words(tmp_path, "Robot", "env.kwargs.length=null eval.max_steps=20 replay.min_size=200"))
    stored, taken = stored_and_taken(tmp_path)
    assert stored == taken
    assert [int(row["env_steps"]) for row in scores(tmp_path / "run")] == [30, 60, 90, 120]


def test_hindsight_calls_the_functions_that_the_config_names(tmp_path):
    named = "replay.hindsight={compute_reward: 'tests.support.envs.only:distance_reward'}"
    train(tmp_path / "run", words(tmp_path, "GoalRobot", named))
    assert len(logged(tmp_path, "built")) == 1
    assert summary(tmp_path / "run")["updates"] > 0


def test_a_team_is_built_once(tmp_path):
    train(tmp_path / "run", words(tmp_path, "Twins", "replay.min_size=200"))
    assert len(logged(tmp_path, "built")) == 1
    assert {float(row["eval_return"]) for row in scores(tmp_path / "run")} == {EVAL_LEVEL * 5}


@pytest.mark.parametrize(
    ("overrides", "message", "built"),
    [
        ("workers.count=2", "workers.count above 1", 0),
        ("env.kwargs.masks=true agent={name: dqn}", "Set env.action_mask=action_mask", 1),
        ("env.schedule.levle=1", "Did you mean level", 1),
        ("env.wrappers=[gymnasium.wrappers:NormalizeReward]", "NormalizeReward", 1),
    ],
)
def test_a_refusal_takes_no_step_and_leaves_no_instance(tmp_path, overrides, message, built):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", words(tmp_path, "Robot", overrides))
    assert len(logged(tmp_path, "built")) == len(logged(tmp_path, "closed")) == built
    assert not logged(tmp_path, "step")
    assert not (tmp_path / "run").exists()


def test_another_command_is_refused_while_one_has_the_env(tmp_path, monkeypatch):
    monkeypatch.setattr(exclusive, "PATIENCE_SECONDS", 0)
    config = load_config("pendulum_sac", settings("unused", words(tmp_path, "Robot"))).resolved()
    with closing(prepare(config).env.open("test", 1)), pytest.raises(InputError, match=f"process {os.getpid()} has it"):
        prepare(config)
    assert len(logged(tmp_path, "built")) == 2


@pytest.mark.parametrize("env", ["Robot", "Simulator"])
def test_init_builds_it_once_and_never_moves_it(tmp_path, monkeypatch, env):
    monkeypatch.setenv("ONLY_FOLDER", str(tmp_path))
    assert run_cli("init", f"tests.support.envs.only:{env}", "env.exclusive=true", cwd=tmp_path).returncode == 0
    assert load_config(tmp_path / "config.yaml").env.exclusive
    assert [len(logged(tmp_path, event)) for event in ("built", "closed", "reset", "step")] == [1, 1, 0, 0]


def test_a_sweep_builds_none_itself_and_runs_one_at_a_time(tmp_path):
    overrides = settings("", words(tmp_path, "Robot"))[:-1]
    refused = run_cli("sweep", "pendulum_sac", *overrides, "--parallel", 2, cwd=tmp_path)
    assert "only one run at a time" in refused.stderr
    assert (
        run_cli("sweep", "pendulum_sac", *overrides, "--slurm", "--grid", "agent.lr=1,2", cwd=tmp_path).returncode == 0
    )
    assert "--array=0-5%1" in (tmp_path / "runs/pendulum_sac-sweep/sweep.sbatch").read_text()
    assert len(logged(tmp_path, "built")) == 1


@pytest.mark.usefixtures("ray_session")
def test_on_ray_the_worker_is_the_process_that_was_looked_at(tmp_path):
    places = {}
    on_ray(tmp_path / "run", words(tmp_path, "Robot"), callbacks=[lambda event: _note_pids(tmp_path, event, places)])
    assert logged(tmp_path, "built") == [[places["worker 0"]]] == [[places["evaluator"]]]
    assert_lone_env_took_turns(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_on_ray_beside_the_learner(tmp_path):
    places = {}
    overrides = words(tmp_path, "Simulator", f"{MANY} workers.on_learner=true replay.on_learner=true")
    on_ray(tmp_path / "run", overrides, callbacks=[lambda event: _note_pids(tmp_path, event, places)])
    assert logged(tmp_path, "built") == [[places["learner"]]]
    assert_many_envs_took_turns(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_replacement_builds_it_once_the_old_one_is_gone(tmp_path, how):
    hit = []

    def hit_once(event):
        if event["event"] == "eval" and not hit:
            hit.append(pids(tmp_path / "run")["worker 0"])
            os.kill(hit[0], how)

    overrides = words(tmp_path, "Robot", "run.env_steps=300 workers.hang_seconds=10")
    assert on_ray(tmp_path / "run", overrides, callbacks=[hit_once])["status"] == "finished"
    assert len(logged(tmp_path, "built")) == 2
    assert_whole_scores(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_on_ray_an_offline_run_keeps_it_in_the_evaluator(tmp_path):
    train(tmp_path / "online", words(tmp_path, "Robot", "replay.min_size=200"))
    places = {}
    overrides = words(tmp_path, "Robot", f"workers.count=0 demos.path={tmp_path / 'online'} run.env_steps=40")
    on_ray(tmp_path / "run", overrides, callbacks=[lambda event: _note_pids(tmp_path, event, places)])
    assert logged(tmp_path, "built") == [[os.getpid()], [places["evaluator"]]]
    assert summary(tmp_path / "run")["test_return"] == EVAL_LEVEL * LENGTH


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_on_ray_a_refusal_closes_it(tmp_path):
    with pytest.raises(InputError, match="dqn"):
        on_ray(tmp_path / "run", words(tmp_path, "Robot", "agent={name: dqn}"))
    assert len(logged(tmp_path, "built")) == len(logged(tmp_path, "closed")) == 1


@pytest.mark.slow
def test_a_search_builds_it_once_in_each_process(tmp_path):
    overrides = settings("", words(tmp_path, "Robot", "runtime.mode=serial"))[:-1]
    options = "--range", "agent.tau=0.1..0.2", "--trials", 1, "--seeds", 1, "--out", tmp_path / "search"
    assert f"with {EVAL_LEVEL * LENGTH}" in run_cli("sweep", "pendulum_sac", *overrides, *options).stdout
    builders = {pid for (pid,) in logged(tmp_path, "built")}
    assert len(builders - {os.getpid()}) == len(logged(tmp_path, "built")) == 2


def _note_pids(folder, event, places):
    if event["event"] == "eval":
        places.update(pids(folder / "run"))
