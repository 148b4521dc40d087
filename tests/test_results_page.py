"""The command that writes docs/results.md."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from distreplay.config.schema import load_config

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"


def page_of(records, folder):
    (folder / "results.json").write_text(json.dumps(records))
    subprocess.run([sys.executable, "-m", "benchmarks.results", "--page", "--docs", folder], cwd=ROOT, check=True)
    return (folder / "results.md").read_text()


def test_the_page_is_what_its_records_give(tmp_path):
    assert page_of(json.loads(PAGE.with_suffix(".json").read_text()), tmp_path) == PAGE.read_text()


def test_every_task_is_a_config(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = re.findall(r"^\| `\w+` \| `(.+)` \|", PAGE.read_text(), re.MULTILINE)
    assert len(lines) > 20
    for source, *overrides in map(shlex.split, lines):
        load_config(source, overrides)


def test_a_row_has_medians_and_ranges_and_counts_a_miss_as_never(tmp_path):
    scores = [6000, 2000], [1000, 7000], [0, 4000]
    runs = [{"steps": [10, 20], "seconds": [60, 180], "score": score} for score in scores]
    line = json.loads(PAGE.with_suffix(".json").read_text())["halfcheetah"]["line"]
    page = page_of({"halfcheetah": {"line": line, "runs": runs, "machine": "a test"}}, tmp_path)
    assert "| 3 | none | 4,000 (2,000 to 7,000) | 20 |" in page and "| 20 (10 to never) | 3.0 (1.0 to never) |" in page
    assert "not measured" in page
