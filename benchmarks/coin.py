"""How often a coin toss is called solved, and how often the test's interval holds the coin's true rate.

python -m benchmarks.coin [RUNS] [HEADS]

Each run has 70 evaluations of 10 tosses and would stop at 80%. Nothing that a policy does changes a toss, and
each evaluation has new luck, so nearly every run has some that reach the goal.
"""

import contextlib
import csv
import io
import statistics
import sys
import tempfile
from pathlib import Path

import distreplay
from benchmarks.common import machine
from tests.support.envs.coin import toss


def run(seed, heads):
    """Return a run's summary, and whether any of its evaluations reached the goal."""
    coin = "env.id=tests.support.envs.coin:LooseCoin", f"env.kwargs.heads={heads}"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        done = distreplay.train(toss(), *coin, f"run.seed={seed}", f"run.dir={folder}")
        rows = csv.DictReader(Path(folder, "eval.csv").read_text().splitlines())
        return done, any(float(row["eval_success"]) >= 0.8 for row in rows)


def measure(runs, heads):
    summaries, reached = zip(*(run(seed, heads) for seed in range(runs)), strict=True)

    def holding(key):
        return sum(done[key][0] <= heads <= done[key][1] for done in summaries)

    return {
        "true rate": heads,
        "runs": runs,
        "an evaluation reached 80%": sum(reached),
        "solved": sum(done["status"] == "solved" for done in summaries),
        "mean `test_success`": round(statistics.mean(done["test_success"] for done in summaries), 3),
        "`test_success_interval` holds the rate": holding("test_success_interval"),
        "`test_return_interval` does": holding("test_return_interval"),
    }


if __name__ == "__main__":
    print(machine())
    found = measure(int(sys.argv[1]) if sys.argv[1:] else 200, float(sys.argv[2]) if sys.argv[2:] else 0.5)
    print(f"| {' | '.join(found)} |\n{'|---' * len(found)}|\n| {' | '.join(map(str, found.values()))} |")
