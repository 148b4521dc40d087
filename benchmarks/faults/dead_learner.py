"""How much training a killed learner or driver costs under default settings, and what the copies for that take.

    python -m benchmarks.faults.dead_learner [--kills 5]

Each case is `pendulum_sac` on Ray, in a process of its own that notes the time of every count of updates. The cost of a
kill is the time since the run had made the updates that it goes on from.
"""

import argparse
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import distreplay
from benchmarks.common import machine
from distreplay.checkpoint.store import Checkpoints
from distreplay.runtime.driver.learner_copies import COPIES_ON_THE_WAY, LearnerCopies
from distreplay.runtime.driver.scheduler import Scheduler

CASES = {
    "64 × 64": ["agent.hidden=[64,64]"],
    "256 × 256, no rate limit": ["agent.hidden=[256,256]", "learner.updates_per_step=null"],
    "2,048 × 2,048, no rate limit": ["agent.hidden=[2048,2048]", "learner.updates_per_step=null"],
}


def train(folder, overrides):
    """Train until killed, and note each count of updates, each new learner and each copy of its state."""
    notes = (folder / "notes").open("a", buffering=1)

    def after(kind, name, describe):
        method = getattr(kind, name)

        def noting(self, *args):
            method(self, *args)
            print(json.dumps([time.time(), name, describe(self, *args)]), file=notes)

        setattr(kind, name, noting)

    after(Scheduler, "learned", lambda _, result: result.updates)
    after(Scheduler, "reset_learner", lambda _, updates: updates)
    after(LearnerCopies, "_answered", lambda _, answer: COPIES_ON_THE_WAY * answer[1])
    after(LearnerCopies, "written", lambda _, seconds: seconds)
    endless = "run.env_steps=1e9", "run.stop_at=null", "run.max_restarts=1000", "learner.compile=false"
    distreplay.train("pendulum_sac", f"run.dir={folder / 'run'}", *endless, *overrides, resume=True)


def read(folder, name, since=0.0):
    lines = (folder / "notes").read_text().splitlines() if (folder / "notes").exists() else []
    return [(at, value) for at, kind, value in map(json.loads, lines) if kind == name and at > since]


def wait_for(folder, name, since):
    while not (found := read(folder, name, since)):
        time.sleep(0.2)
    return found[0]


def seconds_lost(folder, killed_at, updates):
    reached = [at for at, count in read(folder, "learned") if count <= updates and at < killed_at]
    return killed_at - max(reached)


def measure(overrides, kills, rng):
    costs = {"learner": [], "driver": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        command = [sys.executable, "-m", __spec__.name, "--train", scratch, *overrides]
        for _ in range(kills):
            began = time.time()
            with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
                for victim, found in costs.items():
                    wait_for(folder, "written", began)
                    time.sleep(rng.uniform(0, 10))
                    learner = json.loads((folder / "run/actors.json").read_text())["learner"]["pid"]
                    began = time.time()
                    os.kill(learner if victim == "learner" else driver.pid, signal.SIGKILL)
                    if victim == "learner":
                        updates = wait_for(folder, "reset_learner", began)[1]
                    else:
                        driver.wait()
                        saved = Checkpoints(folder / "run/checkpoints").newest(with_replay=False)
                        updates = saved.manifest["ledger"]["updates"]
                    found.append(seconds_lost(folder, began, updates))
        copies = read(folder, "_answered")
        interval = statistics.median(later[0] - earlier[0] for earlier, later in itertools.pairwise(copies))
        spent = sum(seconds for _, seconds in copies + read(folder, "written")) / len(copies)
    return costs, interval, spent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--train", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(Path(args.train[0]), args.train[1:])
        return
    print(machine())
    print("| network | the most that a learner's death cost | a driver's | between copies | CPU for one | share |")
    print("|---|---|---|---|---|---|")
    for name, overrides in CASES.items():
        costs, interval, spent = measure(overrides, args.kills, random.Random(0))
        worst = " | ".join(f"{max(found):.1f} s" for found in costs.values())
        print(f"| {name} | {worst} | {interval:.1f} s | {spent * 1000:.0f} ms | {spent / interval:.1%} |", flush=True)


if __name__ == "__main__":
    main()
