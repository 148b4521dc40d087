"""Steps until Pendulum at another gravity reaches its score: from a policy for the usual gravity, and from nothing.

python -m benchmarks.fine_tuning
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path

import distreplay
from benchmarks.common import machine
from distreplay.cli import runs

SEEDS, GRAVITY, TARGET = 3, 15, -300
OPTIONS = (
    "runtime.mode=serial learner.compile=true eval.every_steps=500 eval.episodes=20 eval.envs=20 run.env_steps=30_000"
)


def steps(folder, seed, *overrides):
    with contextlib.redirect_stdout(io.StringIO()):
        summary = distreplay.train(
            "pendulum_sac", *OPTIONS.split(), f"run.seed={seed}", f"run.dir={folder}", *overrides
        )
    return f"{summary['eval_at']:,}" if summary["status"] == "solved" else "never"


if __name__ == "__main__":
    print(f"{machine()}\n| seed | the first policy at g = {GRAVITY} | steps to {TARGET}, fine-tuned | from nothing |")
    print("|---|---|---|---|")
    heavier = f"env.kwargs.g={GRAVITY}", f"run.stop_at={TARGET}"
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as scratch:
            steps(first := Path(scratch, "first"), seed)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                runs.eval(str(first), [heavier[0]])
            tuned = steps(Path(scratch, "tuned"), seed, *heavier, f"run.init_from={first}")
            fresh = steps(Path(scratch, "fresh"), seed, *heavier)
            print(f"| {seed} | {json.loads(printed.getvalue())['eval_return']:.0f} | {tuned} | {fresh} |", flush=True)
