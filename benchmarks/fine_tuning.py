"""Steps until Pendulum at another gravity reaches its score: from a policy for the usual gravity, and from nothing.

python -m benchmarks.fine_tuning
"""

import contextlib
import io
import json
import math
import tempfile
from pathlib import Path

import distreplay
from benchmarks.common import machine
from benchmarks.results import spread
from distreplay.cli import runs

SEEDS, GRAVITIES, TARGET = 6, (12, 15), -300
OPTIONS = (
    "runtime.mode=serial learner.compile=true eval.every_steps=500 eval.episodes=20 eval.envs=20 run.env_steps=30_000 "
    "eval.confirm_episodes=0"
)


def steps(folder, seed, *overrides):
    with contextlib.redirect_stdout(io.StringIO()):
        summary = distreplay.train(
            "pendulum_sac", *OPTIONS.split(), f"run.seed={seed}", f"run.dir={folder}", *overrides
        )
    return summary["eval_at"] if summary["status"] == "solved" else math.inf


def measure(first, seed, gravity):
    """The first policy's score at this gravity, and the steps from all its weights, all but the actor, and none."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runs.eval(str(first), [changed := f"env.kwargs.g={gravity}"], repeat=True)
    starts = [f"run.init_from={first}"], [f"run.init_from={first}", "run.init_except=[actor]"], []
    return json.loads(printed.getvalue())["eval_return"], *(
        steps(f"{first}-{gravity}-{index}", seed, changed, f"run.stop_at={TARGET}", *start)
        for index, start in enumerate(starts)
    )


if __name__ == "__main__":
    print(machine())
    print("| gravity | the first policy's score | from all its weights | with a new actor | from nothing |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        firsts = [Path(scratch, str(seed)) for seed in range(SEEDS)]
        for seed, first in enumerate(firsts):
            steps(first, seed)
        for gravity in GRAVITIES:
            columns = zip(*(measure(first, seed, gravity) for seed, first in enumerate(firsts)), strict=True)
            print(f"| {gravity} | {' | '.join(spread(column, '{:,.0f}') for column in columns)} |", flush=True)
