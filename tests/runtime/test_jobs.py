"""The parts of jobs and sweeps that need no cluster. test_cluster.py joins them up."""

import os
import signal
import subprocess
import sys
import zipfile

import pytest

from distreplay.core.errors import InputError
from distreplay.runtime.jobs import dashboard, fetch, sweep
from distreplay.runtime.jobs.status import JOB_ID_VARIABLE
from distreplay.runtime.signals import STOP_SIGNALS


@pytest.mark.parametrize(("job", "recorded"), [("a", {"distreplay-a.running", "distreplay-a.solved"}), ("", set())])
def test_only_a_job_records_its_status_beside_its_log(job, recorded, tmp_path):
    code = """
import sys
from distreplay.runtime.jobs.status import RunStatus, record_status
record_status(RunStatus.RUNNING)
record_status(RunStatus.SOLVED)
assert not {"ray", "numpy"} & set(sys.modules)
"""
    for output in (subprocess.PIPE, (tmp_path / "log").open("w")):  # beside a pipe, nothing can be written
        subprocess.run([sys.executable, "-c", code], stdout=output, env=os.environ | {JOB_ID_VARIABLE: job}, check=True)
    output.close()
    assert set(os.listdir(tmp_path)) == {"log", *recorded}


@pytest.mark.parametrize(
    ("status", "code", "recorded", "expected"),
    [
        ("PENDING", None, "", ("pending", None)),
        ("RUNNING", None, "running", ("running", None)),
        ("SUCCEEDED", 0, "running solved", ("succeeded", 0)),
        ("FAILED", 2, "", ("failed", 2)),
        ("FAILED", -9, "running", ("failed", 1)),
        ("FAILED", None, "", ("failed", 1)),
        ("FAILED", 75, "running stopped", ("stopped", 75)),
        ("STOPPED", None, "", ("stopped", 75)),
        ("STOPPED", None, "running stopped", ("stopped", 75)),
        ("STOPPED", None, "running finished", ("stopped", 75)),
        ("STOPPED", None, "running failed", ("failed", 1)),
        ("STOPPED", None, "running", ("failed", 1)),
    ],
)
def test_a_jobs_state_follows_from_rays_record_and_the_runs(status, code, recorded, expected):
    job = {"submission_id": "a", "driver_node_id": "n", "status": status, "driver_exit_code": code}
    files = {"distreplay-b.failed", *(f"distreplay-a.{name}" for name in recorded.split())}
    state = dashboard._state({**job, "metadata": None, "message": None}, lambda node: files)
    assert (state.state, state.exit_status) == expected


def test_an_archive_is_removed_if_nobody_comes_for_it_or_it_is_too_large(tmp_path, monkeypatch):
    (logs := tmp_path / "logs").mkdir()
    (tmp_path / "config.yaml").touch()
    (tmp_path / "best.safetensors").write_bytes(policy := os.urandom(100_000))
    offered = []
    monkeypatch.setattr(fetch.time, "sleep", lambda _: offered.append(zipfile.Path(logs / "a.zip", "best.safetensors")))
    with pytest.raises(InputError, match="did not begin"):
        fetch.offer(str(tmp_path), logs / "a.zip")
    assert offered[0].read_bytes() == policy and not os.listdir(logs)
    monkeypatch.setattr(fetch, "MAX_BYTES", 50_000)
    with pytest.raises(InputError, match="over 50,000 bytes"):
        fetch.offer(str(tmp_path), logs / "a.zip")
    assert not os.listdir(logs)


@pytest.mark.parametrize("sent", STOP_SIGNALS)
@pytest.mark.usefixtures("hears_hangups")
def test_a_sweep_goes_on_after_a_failure_and_has_its_runs_save_on_a_stop_signal(sent, tmp_path, monkeypatch):
    """A script stands in for each run. The second one signals the sweep."""
    (python := tmp_path / "python").write_text('#!/bin/sh\neval "$3"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    second = f"trap 'sleep 0.1; echo saved; exit 75' TERM; kill -{sent:d} $PPID; while :; do sleep 0.05; done"
    trials = [sweep.Trial(name, [line], None) for name, line in {"a": "exit 1", "b": second, "c": "true"}.items()]
    assert sweep.run_here(trials, tmp_path, 1) == (130 if sent == signal.SIGINT else 75)
    assert (tmp_path / "b.log").read_text() == "saved\n" and not (tmp_path / "c.log").exists()
