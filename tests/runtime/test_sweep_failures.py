"""Sweeps and searches that are killed, meet each other, or find their files torn."""

import json
import logging
import random
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest

from distreplay.checkpoint.mirrored import run_folder
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.runtime.jobs import search, sweep
from distreplay.runtime.jobs.search_space import SearchSpace
from distreplay.runtime.jobs.study_repair import open_log
from distreplay.runtime.jobs.survivors import Survivors
from tests.checkpoint.samples import SEARCH, TINY
from tests.support.cli import run_cli
from tests.support.runs import started, summary, wait_for

STORED = Path(__file__).parents[1] / "checkpoint/stored/0.3.0/searches/tau"
SWEEP = "sweep", "pendulum_sac", *TINY.split()


def ended(status):
    return SimpleNamespace(poll=lambda: status, terminate=lambda: None, wait=lambda: None)


@pytest.fixture
def starts(monkeypatch):
    """The runs that are started. They are real, but in this process, as a new one would spend seconds on imports."""
    trials = []

    def start(trial, _):
        trials.append(trial)
        return ended(run_cli(*trial.command).returncode)

    monkeypatch.setattr(sweep, "start", start)
    monkeypatch.setattr(sweep, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(search, "POLL_SECONDS", 0.01)
    return trials


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "search")


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_run_that_outlives_its_sweep_is_waited_for_and_counts_as_running(scheme, starts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = f"{scheme}{tmp_path}/out"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    survivor = run_folder(f"{out}/seed-1").__enter__()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    seen = threading.Event()
    started_beside_it = []
    holds = Survivors.holds
    monkeypatch.setattr(Survivors, "holds", lambda *args: (seen.set(), holds(*args))[1])

    def end_later():
        seen.wait(60)
        threading.Event().wait(0.3)
        started_beside_it.extend(starts)
        survivor.__exit__()

    threading.Thread(target=end_later).start()
    result = run_cli(*SWEEP, "--seeds=2", "--parallel=1", "--out", out)
    assert result.returncode == 0 and "seed-1 is still going" in result.stdout and "failed" not in result.stdout
    assert started_beside_it == [] and [trial.name for trial in starts] == ["seed-1", "seed-0"]


def test_a_run_is_found_before_it_has_locked_its_folder(tmp_path):
    (tmp_path / "distreplay.py").write_text("import time; print(flush=True); time.sleep(60)")
    line = [sys.executable, "-m", "distreplay", "train", "--resume", "config", "run.dir=out/seed-0"]
    with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        survivors = Survivors()
        assert survivors.holds(f"{tmp_path}/out/seed-0") and not survivors.holds(f"{tmp_path}/out/seed-1")
        survivors.stop([f"{tmp_path}/out/seed-0"])
        assert not survivors.holds(f"{tmp_path}/out/seed-0")


@pytest.mark.slow
def test_a_killed_sweep_is_started_again_while_its_run_lives(tmp_path):
    line = *SWEEP, "run.env_steps=3000", "eval.every_steps=1000", "--seeds=2", "--parallel=1", "--out", tmp_path
    with started(*line) as first:
        wait_for((tmp_path / "seed-0/config.yaml").exists)
        first.kill()
    with started(*line) as second:
        wait_for((tmp_path / "seed-1.log").exists)
        assert summary(tmp_path / "seed-0")["status"] == "finished"
        assert "failed" not in second.stdout.read() and second.wait() == 0


def test_a_job_that_is_still_going_counts_as_running(monkeypatch):
    polls = {"old": [0, None, None], "new": [0]}
    jobs = SimpleNamespace(
        runs=lambda: [
            SimpleNamespace(job="old", run_dir="~/distreplay-runs/out/seed-1", exit_status=None),
            SimpleNamespace(job="another sweep's", run_dir="~/distreplay-runs/other/out/seed-0", exit_status=None),
        ],
        state=lambda job: SimpleNamespace(exit_status=polls[job].pop()),
    )
    submitted = []

    def submit(_, config, name, resume):
        submitted.append((name, list(polls["old"])))
        return "new"

    monkeypatch.setattr(sweep, "submit", submit)
    monkeypatch.setattr(sweep, "POLL_SECONDS", 0)
    assert sweep.run_on(jobs, sweep.plan("pendulum_sac", [], [], 2, "out"), parallel=1) == 0
    assert submitted == [("seed-0", [])]


@pytest.mark.parametrize("line", [SWEEP, SEARCH.split()], ids=["sweep", "search"])
def test_a_second_sweep_on_one_folder_is_refused(line, starts, tmp_path):
    with sweep.alone_in(str(tmp_path)):
        result = run_cli(*line, "--out", tmp_path)
    assert result.returncode == 2 and "is in use by process" in result.stderr and not starts


@pytest.mark.parametrize("status", [-9, 75])
def test_a_trial_whose_run_was_killed_is_resumed(status, starts, tmp_path, monkeypatch):
    start = sweep.start
    endings = [ended(status)]
    monkeypatch.setattr(sweep, "start", lambda *args: endings.pop() if endings else start(*args))
    result = run_cli(*SEARCH.split(), "--trials=1", "--out", tmp_path)
    run = tmp_path / "trial-0/seed-0"
    ranked = summary(run)["test_return"]
    fresh = json.loads(run_cli("eval", run, "--seed", 0).stdout)["eval_return"]
    assert f"Trial 0 scored {ranked:.4g}" in result.stdout
    assert f"The best is trial 0, with {fresh:.4g}" in result.stdout and fresh != pytest.approx(ranked)


def space_in(out, *changes):
    ranges = ["agent.tau=log:0.001..0.1"]
    return SearchSpace("pendulum_sac", [*TINY.split(), *changes], ranges, ["agent.critics=1,2"], 1, out)


def trials_in(space):
    study = optuna.load_study(study_name="sweep", storage=optuna.storages.JournalStorage(open_log(space)))
    return [(f"{one.params['agent.tau']:.6g}", one.params["agent.critics"], one.value) for one in study.trials]


def damaged_logs(sound, rng):
    """Yield the log with each line torn, and with a digit changed in each number that decides the best."""
    lines = sound.splitlines(keepends=True)
    for index, line in enumerate(lines):
        cut = rng.randrange(1, len(line) - 2)
        yield b"".join([*lines[:index], line[:cut], *lines[index + 1 :]])
    yield b""
    keys = rb'(?:"trial_id":|"state":|"values":\[-|"param_value_internal":(?:0\.0)?|log:0\.00|env_steps: |tau: 0\.00)'
    for found in re.finditer(keys + rb"(\d)", sound):
        digit = (int(found[1]) + 1) % 10
        yield sound[: found.start(1)] + str(digit).encode() + sound[found.end(1) :]


@pytest.mark.parametrize("checksums", [False, True], ids=["as 0.3.0 wrote it", "with checksums"])
def test_damage_anywhere_in_a_searchs_log_leaves_each_trial_right_or_to_be_scored_again(checksums, stored, caplog):
    space = space_in(stored)
    ends = space.ends()
    space.ends = lambda: ends
    configs = [load_config(stored / f"trial-{number}/seed-0/config.yaml") for number in range(2)]
    scores = [summary(stored / f"trial-{number}/seed-0")["eval_return"] for number in range(2)]
    expected = [(f"{one.agent.tau:.6g}", str(one.agent.critics)) for one in configs]
    assert trials_in(space) == [(*params, score) for params, score in zip(expected, scores, strict=True)]
    assert not (stored / "aside").exists() and not caplog.records

    sound = ((stored if checksums else STORED) / "study.log").read_bytes()
    for damaged in damaged_logs(sound, random.Random(0)):
        (stored / "study.log").write_bytes(damaged)
        trials = trials_in(space)
        assert [trial[:2] for trial in trials] == expected
        assert all(trial[2] in (score, None) for trial, score in zip(trials, scores, strict=True))
        if checksums and damaged:
            assert any(trial[2] for trial in trials)  # one torn line costs at most one score
        if checksums:
            kept = re.search(r"It is kept as (.*)\.$", caplog.records[-1].getMessage())[1]
            assert Path(kept).read_bytes() == damaged


def test_a_search_with_torn_files_names_them_and_finds_the_same_best(stored, starts, caplog):
    best = (stored / "best.yaml").read_bytes()
    (stored / "best.yaml").write_bytes(best[:300])
    (stored / "study.log").write_bytes(
        (STORED / "study.log").read_bytes().replace(b'"values":[-25.7', b'"values":[-15.7')
    )
    (stored / "trial-1/seed-0/eval.csv").write_bytes(b"env_steps,upd\0\0\0\n30,10,3.2,-5.7,,6.0\n")
    (stored / "trial-1/seed-0/summary.json").write_bytes(b'{"status": "fini')
    with caplog.at_level(logging.WARNING):
        result = run_cli(*SEARCH.split(), "--trials=2", "--out", stored)
    assert "Trial 1 scored -25.72" in result.stdout and "The best is trial 0, with" in result.stdout
    assert load_config(stored / "best.yaml", ["agent.critic_only=[]"]).agent == load_config(STORED / "best.yaml").agent
    assert (stored / "aside/best.yaml").read_bytes() == best[:300]
    assert all(f"kept as {stored}/aside/{name}" in caplog.text + result.stderr for name in ("best.yaml", "study.log"))


def test_the_runs_of_a_search_whose_log_is_gone_are_not_taken_for_another_searchs(stored):
    (stored / "study.log").unlink()
    with pytest.raises(InputError, match=r"holds a search with agent\.lr=0\.01, and this sweep gives 0\.5"):
        open_log(space_in(stored, "agent.lr=0.5"))
    assert not (stored / "study.log").exists()


def test_a_plot_leaves_out_and_names_only_what_is_torn(stored, tmp_path, caplog):
    shutil.copytree(stored / "trial-0", stored / "trial-2")
    (stored / "trial-2/seed-0/config.yaml").write_bytes(b"env:\n  id: [")
    scores = stored / "trial-0/seed-0/eval.csv"
    scores.write_bytes(scores.read_bytes().replace(b"3.24,-25", b"\0\0\0\0"))
    (stored / "trial-1/seed-0/id").write_text("0123456789abcdef")
    shutil.copytree(STORED / "trial-1/seed-0", stored / "trial-1/seed-0/aside")
    result = run_cli("plot", stored, "--out", tmp_path / "curves.svg")
    assert "2 runs in 2 curves" in result.stdout and "trial-2/seed-0 is left out" in result.stdout
    assert f"{scores} has torn lines, which are left out: 1 of 2" in caplog.text + result.stderr
