"""How near many slow workers come to their ideal rate, and what they cost the driver.

    python -m benchmarks.workers

Each worker has one CartPole that sleeps 20 ms a step, so the ideal is 50 steps a second for each that is not stuck.
DQN learns at one update for four steps, and is evaluated every 2,000 steps on the same slow env. The figures are of
`--seconds` from five seconds after every worker is up. The driver's CPU includes Ray's threads in its process.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import distreplay
from benchmarks.common import machine

STEP_SECONDS, SETTLE_SECONDS = 0.02, 5.0
SETTINGS = (
    f"env.id=tests.support.envs.sleepy:Sleepy-v0 env.kwargs.seconds={STEP_SECONDS} workers.envs=1 agent.hidden=[64] "
    "learner.updates_per_step=0.25 eval.every_steps=2000 run.env_steps=1e8 run.stop_at=null run.log_seconds=1"
)


def measure(workers, stuck, seconds, overrides):
    """Returns the steps a second, and the driver's CPU seconds a second."""
    marks, up = [], []

    def note(event):
        if event["event"] != "metrics":
            return False
        if not up and sum(name.startswith("worker") for name in json.loads(roster.read_text())) == workers:
            up.append(time.monotonic())
        if up and time.monotonic() - up[0] > SETTLE_SECONDS and (not marks or marks[-1][0] - marks[0][0] < seconds):
            marks.append((time.monotonic(), event["env_steps"], time.process_time()))
        return bool(marks) and marks[-1][0] - marks[0][0] >= seconds

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        roster, stick = Path(folder, "run/actors.json"), Path(folder, "stick")
        if stuck:
            stick.touch()
        options = f"workers.count={workers}", f"env.kwargs.stick={stick}", f"run.dir={folder}/run", *overrides
        summary = distreplay.train("cartpole_dqn", *SETTINGS.split(), *options, callbacks=[note])
        assert not stick.exists() and not summary["restarts"], "A worker should be stuck, and none replaced."
    elapsed, steps, cpu = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return steps / elapsed, cpu / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 16, 48])
    parser.add_argument("--seconds", type=float, default=30)
    args = parser.parse_args()
    print(
        f"{machine()}\n\n| workers | stuck | steps/s | of the ideal | driver: of a core | µs a step |\n"
        + "|---" * 6
        + "|"
    )
    for workers in args.workers:
        for stuck in (0, 1):
            rate, cpu = measure(workers, stuck, args.seconds, args.overrides)
            share = rate * STEP_SECONDS / (workers - stuck)
            print(
                f"| {workers} | {stuck} | {rate:,.0f} | {share:.1%} | {cpu:.1%} | {cpu / rate * 1e6:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
