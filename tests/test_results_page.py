"""The command that writes docs/results.md."""

import json
import shlex
import subprocess

import pytest

from benchmarks import results
from distreplay.config.schema import load_config
from distreplay.runtime import launch
from distreplay.runtime.jobs import sweep
from tests.runtime.helpers import SMALL, scores


def test_the_page_is_what_its_records_give_and_every_task_is_a_config():
    assert (results.DOCS / "results.md").read_text() == results.page(
        json.loads((results.DOCS / "results.json").read_text())
    )
    for task in results.TASKS.values():
        source, *overrides = shlex.split(task.line)
        assert load_config(source, overrides).run.stop_metric == task.metric.removeprefix("eval_")


def test_a_row_has_medians_and_ranges_and_counts_a_miss_as_never():
    runs = [{"steps": [10, 20], "seconds": [60, 180], "score": score} for score in ([6, 2], [1, 7], [0, 4])]
    row = results.row(results.Task("T", "preset", 5, "P"), {"runs": runs})
    assert row == "| T | 3 | 4 (2 to 7) | 20 | P | 5 | 20 (10 to never) | 3.0 (1.0 to never) |"


def test_the_command_trains_what_is_missing_and_keeps_the_other_rows(tmp_path, monkeypatch):
    def sweep_in_this_process(line):
        source, *overrides, _, seeds, _, out = line[4:]
        trials = sweep.plan(source, overrides, (), int(seeds), out)
        return subprocess.CompletedProcess(line, max(launch.train(trial.config, resume=True) for trial in trials))

    line = f"cartpole_dqn {SMALL} runtime.mode=serial run.env_steps=100 eval.every_steps=50"
    monkeypatch.setattr(results, "TASKS", {name: results.Task(name, line, 1, "P", ((50, 9),)) for name in "ab"})
    monkeypatch.setattr(results, "subprocess", type("", (), {"run": staticmethod(sweep_in_this_process)}))
    folders, first = ["--out", str(tmp_path), "--docs", str(tmp_path)], tmp_path / "a/seed-0/eval.csv"
    results.main(["a", *folders])
    written = first.stat().st_mtime_ns
    assert "not measured" in (tmp_path / "results.md").read_text()
    results.main(["b", *folders])
    results.main(["a", "--seeds", "4", *folders])
    page, records = (tmp_path / "results.md").read_text(), json.loads((tmp_path / "results.json").read_text())
    assert "| a | 4 |" in page and "| b | 3 |" in page and first.stat().st_mtime_ns == written
    assert records["a"]["runs"][3]["score"] == [float(row["eval_return"]) for row in scores(tmp_path / "a/seed-3")]
    assert "published" in (tmp_path / "results.svg").read_text()
    with pytest.raises(SystemExit):
        results.main(["--seeds", "2", *folders])
