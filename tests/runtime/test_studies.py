"""The commands around a run, called in this process."""

import json
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import optuna.storages.journal
import pytest
from typer.testing import CliRunner

import distreplay
from distreplay.checkpoint.folder import RunFolder
from distreplay.cli import app
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.metrics.curves import Curve, band, grouped
from distreplay.runtime.jobs import sweep
from tests.support.buffers import buffer, episode
from tests.support.cli import run_cli
from tests.support.runs import SMALL, files, started, summary, wait_for

SERIAL = [*SMALL.replace("run.stop_at=null", "").split(), "runtime.mode=serial"]


def cli(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_help_and_version_load_nothing_heavy():
    code = "import sys; from distreplay.cli import app; print({'torch', 'ray', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert cli("--version") == f"distreplay {distreplay.__version__}\n"
    assert all(len(line.split()) > 4 for line in cli("presets").splitlines())


@pytest.mark.parametrize(
    ("env", "agent", "hindsight"),
    [
        ("CartPole-v1", "dqn", False),
        ("HalfCheetah-v5", "xqc", False),
        ("FetchReach-v4", "tqc", True),
        ("ALE/Pong-v5", "btr", False),
        ("distreplay/DotGoal-v0", "drq", True),
        ("examples.goal_env.walk:Walk", "tqc", True),
    ],
)
def test_init_suits_the_env(env, agent, hindsight, tmp_path):
    cli("init", env, "--out", tmp_path / "mine.yaml")
    config = load_config(tmp_path / "mine.yaml")
    assert (config.env.id, config.agent.name, bool(config.replay.hindsight)) == (env, agent, hindsight)
    with pytest.raises(InputError, match="exists"):
        cli("init", env, "--out", tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("line", "found", "other"),
    [
        ("cartpole_dqn env.id=Taxi-v4", "action_mask: action_mask", "env.action_mask=false"),
        ("minatar_btr agent.encoder.channels=[2]", "images:", "agent.images=[]"),
    ],
)
def test_a_sweep_knows_its_runs_though_they_store_what_they_found_in_the_env(line, found, other, tmp_path):
    preset, *overrides = line.split()
    overrides += [*SERIAL, "run.env_steps=16", "eval.max_steps=2"]
    trials = sweep.plan(preset, overrides, [], 1, str(tmp_path))
    cli(*trials[0].command)
    assert found in (tmp_path / "seed-0/config.yaml").read_text()
    sweep.refuse_other_runs(trials)
    with pytest.raises(InputError, match=f"holds a run with {other.partition('=')[0]}="):
        sweep.refuse_other_runs(sweep.plan(preset, [*overrides, other], [], 1, str(tmp_path)))


def test_a_sweep_is_stopped_resumed_plotted_and_inspected(tmp_path):
    options = *SERIAL, "run.env_steps=900"
    sweeping = "sweep", "pendulum_sac", *options, "--seeds=1", "--out", tmp_path
    line = *sweeping, "--grid=agent.hidden=[4],[4,4]"
    first, second = (tmp_path / name / "seed-0" for name in ("agent.hidden=_4_", "agent.hidden=_4_4_"))
    with started(*sweeping, "--grid=agent.hidden=[4,4]") as process:
        wait_for((second / "config.yaml").exists)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 75
    cli(*sweep.plan("pendulum_sac", options, ["agent.hidden=[4]"], 1, str(tmp_path))[0].command)  # in this process
    before = files(first)
    assert summary(second)["status"] == "stopped"
    cli(*line, "--parallel=2")
    assert files(first) == before and summary(second)["env_steps"] == 900
    with pytest.raises(InputError, match=r"holds a run with agent\.lr=0\.001, and this sweep gives 0\.5"):
        cli(*line, "agent.lr=0.5")
    assert "2 runs in 2 curves" in cli("plot", tmp_path, "--out", tmp_path / "curves.svg")
    assert "agent.hidden=[4, 4] (1 run)" in (tmp_path / "curves.svg").read_text()
    described = json.loads(cli("inspect", second, "--verify"))
    assert (described["env"], described["env_steps"], described["replay"]["steps"]) == ("Pendulum-v1", 900, 900)


def test_a_slurm_array_keeps_text_as_text(tmp_path):
    out = tmp_path / "it's $(touch oops) 100%"
    cli("sweep", "pendulum_sac", *SERIAL, "run.seed=5", "--seeds=2", "--slurm", "--out", out)
    lint = subprocess.run([os.path.dirname(sys.executable) + "/shellcheck", "-S", "warning", out / "sweep.sbatch"])
    task = subprocess.run(["bash", out / "sweep.sbatch"], env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"})
    assert lint.returncode == task.returncode == 0 and "--array=0-1\n" in (out / "sweep.sbatch").read_text()
    assert summary(out / "seed-6")["status"] == "finished" and not (out / "seed-5").exists()


@pytest.mark.parametrize(
    ("grid", "message"),
    [(["agent.lr"], "key=first,second"), (["agent.lr=1e-3,fast"], "agent.lr"), (["run.seed=1,2"], "--seeds")],
)
def test_a_bad_grid_is_refused_before_any_run(grid, message):
    with pytest.raises(InputError, match=message):
        sweep.plan("pendulum_sac", [], grid, 2, "out")


def test_seeds_make_one_band_over_the_steps_that_they_share():
    def curve(lr, steps, scores):
        return Curve({"env.id": "E", "agent.lr": lr}, {"x": np.array(steps), "y": np.array(scores)})

    groups = grouped([curve("1", [0, 10], [0, 10]), curve("2", [0], [0]), curve("1", [0, 5, 20], [2, 3, 6])])
    points, values = band(groups["agent.lr=1"], "x", "y")
    assert points.tolist() == [0, 5, 10] and values.tolist() == [[0, 5, 10], [2, 3, 4]] and len(groups) == 2


def test_inspect_describes_a_saved_replay(tmp_path):
    (replay := buffer(100)).add(episode(3))
    replay.save(tmp_path)
    assert json.loads(cli("inspect", tmp_path))["steps"] == 3


def test_a_search_is_stopped_and_goes_on_to_write_its_best_config(tmp_path, monkeypatch):
    """Its runs are real, but in this process, as each new one would spend seconds on imports."""
    started_runs = []

    def start(trial, logs):
        assert "free" in stopped or not stopped
        if not (logs / trial.name / "config.yaml").exists():
            started_runs.append(trial.config)
            cli(*trial.command)
        if len(started_runs) == 3 and logs.name not in stopped:
            stopped.append(logs.name)
            os.kill(os.getpid(), signal.SIGTERM)
        return SimpleNamespace(poll=lambda: 0, terminate=lambda: None, wait=lambda: None)

    stopped = []
    monkeypatch.setattr(sweep, "start", start)
    monkeypatch.setattr("distreplay.runtime.jobs.search.POLL_SECONDS", 0)
    line = (
        "sweep",
        "pendulum_sac",
        *SERIAL,
        "env.max_episode_steps=5",
        "run.env_steps=20",
        "--seeds=2",
        "--out",
        tmp_path,
    )
    line += "--range=env.kwargs.g=log:0.1..100", "--range=agent.critics=1..3", "--grid=agent.hidden=[2],[3,3]"
    assert run_cli(*line, "--trials=10").returncode == 75
    survivor = RunFolder(tmp_path / "trial-1/seed-0").__enter__()  # as a run that has outlived its search
    threading.Timer(0.5, lambda: (stopped.append("free"), survivor.__exit__())).start()
    assert "The best is trial" in cli(*line, "--trials=10")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    trials = optuna.load_study(study_name="sweep", storage=storage).trials
    seeds = [[summary(run)["test_return"] for run in tmp_path.glob(f"trial-{i}/seed-?")] for i in range(10)]
    whole = {trial.number: trial.value for trial in trials if trial.state.name == "COMPLETE"}
    pruned = [trial.number for trial in trials if trial.state.name == "PRUNED"]
    assert whole == {i: pytest.approx(np.mean(seeds[i])) for i in whole} and len(whole) + len(pruned) == 10
    assert pruned and min(pruned) >= 5 and all(len(seeds[i]) == 1 for i in pruned)
    assert len(started_runs) == sum(map(len, seeds)) and len({run.env.kwargs["g"] for run in started_runs}) == 10
    best, ran = (
        load_config(tmp_path / "best.yaml"),
        load_config(tmp_path / f"trial-{max(whole, key=whole.get)}/seed-0/config.yaml"),
    )
    assert (best.env, best.agent, best.run.dir) == (ran.env, ran.agent, None)
    for change, words in {
        "--range=agent.tau=0.1..0.2": "with agent.tau=null, and this sweep gives 0.1..0.2",
        "--seeds=3": "with --seeds=2, and this sweep gives 3",
        "agent.lr=0.5": "with agent.lr=0.001, and this sweep gives 0.5",
        "run.stop_metric=success": "success",
        "run.env_steps=30": "with run.env_steps=20, and this sweep gives 30",
    }.items():
        assert words in run_cli(*line, change).stderr


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--range=agent.lr=1e-3", "key=low..high"),
        ("--range=agent.lr=2..1", "low below high"),
        ("--range=agent.lr=log:0..1", "above 0"),
        ("--range=agent.rl=0.1..1", "is not a setting"),
        ("--range=replay.gamma=0.5..1.5", "replay.gamma must be"),
        ("--range=run.seed=0..9", "sets run.dir and run.seed itself"),
        ("--trials=5", "needs a --range or a --grid"),
    ],
)
def test_a_bad_search_is_refused_before_any_run(option, words, tmp_path):
    result = run_cli("sweep", "pendulum_sac", option, "--out", tmp_path / "out")
    assert result.returncode == 2 and words in result.stderr and not (tmp_path / "out").exists(), result.stderr
