"""Send SIGKILLs at random to a run's workers, shards, learner, evaluator and whole, then balance the books.

    python -m benchmarks.soak --kills 50

The harness keeps two records of its own: each push that a worker saw acknowledged, and the content of the newest
checkpoint just before each kill. It reads checkpoints from the documented format, with none of distreplay's code.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import machine

SHARDS, GOAL = 2, -200
VICTIMS = ("worker", "shard", "learner", "run", "shard", "worker", "evaluator")
SETTINGS = (
    f"env.id=benchmarks.soak_env:SoakPendulum-v0 workers.count=2 replay.shards={SHARDS} replay.priority.alpha=0.6 "
    "run.env_steps=10_000_000 run.stop_at=null run.max_restarts=100 checkpoint.every_seconds=1.5 "
    "eval.every_steps=1000"
)


def fingerprints(rows):
    """For each row that is a step of its own: episode, step and a checksum of all its bytes. Else None."""
    return [[int(r["episode"]), int(r["step"]), zlib.crc32(r.tobytes())] if r["flags"] & 1 else None for r in rows]


def newest_checkpoint(run):
    """For each shard: its tail, its head, and its steps by position."""
    while manifests := sorted(run.glob("checkpoints/[0-9]*/manifest.json")):
        with contextlib.suppress(FileNotFoundError):  # the run removed it meanwhile
            replay = json.loads(manifests[-1].with_name("replay.json").read_text())
            dtype, shards = np.dtype([(name, kind, tuple(shape)) for name, kind, shape in replay["row"]]), []
            for store in replay["stores"]:
                steps = {}
                for chunk in store["chunks"]:
                    rows = np.load(run / "checkpoints/chunks" / chunk["file"]).view(dtype).ravel()
                    steps.update(enumerate(fingerprints(rows), chunk["start"]))
                held = {at: step for at, step in steps.items() if step and at >= store["tail"]}
                shards.append((store["tail"], store["head"], held))
            return shards
    return [(0, 0, {})] * SHARDS


class Soak:
    def __init__(self, folder, seed, capacity):
        self.run, self.journals, self.rng = folder / "run", folder / "journals", random.Random(seed)
        self.journals.mkdir(parents=True)
        self.log, self.scratch = folder / "log.txt", tempfile.mkdtemp(prefix="soak", dir="/tmp")
        self.train = ["train", "pendulum_sac", "--resume", *SETTINGS.split(), f"run.dir={self.run}"]
        self.train += [f"run.seed={seed}", f"replay.capacity={capacity}"]
        self.kills, self.counts, self.process = [], Counter(), None

    def start(self, *args):
        (self.run / "actors.json").unlink(missing_ok=True)
        variables = os.environ | {"SOAK_JOURNALS": str(self.journals), "TMPDIR": self.scratch}
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "distreplay", *args]
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=variables, start_new_session=True)

    def wait_for(self, what, condition, pause=0.02):
        deadline = time.monotonic() + 240
        while not (found := condition()):
            assert self.process.poll() is None, f"The run ended by itself:\n{self.log.read_text()[-3000:]}"
            assert time.monotonic() < deadline, f"No {what} in 240 s:\n{self.log.read_text()[-3000:]}"
            time.sleep(pause)
        return found

    def actors(self):
        """All of them, once none is missing."""
        with contextlib.suppress(OSError, psutil.Error):
            roster = json.loads((self.run / "actors.json").read_text())
            found = {name: psutil.Process(place["pid"]) for name, place in roster.items()}
            if len(found) == SHARDS + 4 and all(p.status() != psutil.STATUS_ZOMBIE for p in found.values()):
                return found
        return None

    def wait_for_steps(self):
        def written():
            return sum(path.stat().st_size for path in self.journals.iterdir())

        before = written()
        self.wait_for("new step", lambda: written() > before)

    def kill(self, victim):
        actors = self.wait_for("full set of actors", self.actors)
        if victim == "run" or not self.kills or self.kills[-1][3] == "run" or self.rng.random() < 0.7:
            self.wait_for_steps()  # the others come while the last victim is still being replaced
            time.sleep(self.rng.uniform(0, 3))
        name = victim if victim == "run" else self.rng.choice([name for name in actors if name.startswith(victim)])
        family = [self.process, *self.process.children(recursive=True)] if name == "run" else [actors[name]]
        saved, whole = newest_checkpoint(self.run), None
        if self.rng.random() < 0.4:
            chunks = set(self.run.glob("checkpoints/chunks/*"))
            self.wait_for("save", lambda: set(self.run.glob("checkpoints/chunks/*")) - chunks, pause=0.001)
            whole = self.newest_manifest()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        shards = range(SHARDS) if name == "run" else [int(name[-1])] if victim == "shard" else []
        self.kills.append((time.time(), shards, saved, victim))
        self.counts[f"kills of the {victim}"] += 1
        if whole is not None and whole == self.newest_manifest():
            newest = max(path.stat().st_mtime for path in self.run.glob("checkpoints/chunks/*"))
            self.counts["kills in the middle of a save"] += not whole or whole[-1].stat().st_mtime < newest
        if name == "run":
            self.process.wait()
            self.start(*self.train)

    def newest_manifest(self):
        return sorted(self.run.glob("checkpoints/[0-9]*/manifest.json"))[-1:]

    def finish(self, goal):
        self.wait_for("full set of actors", self.actors)
        self.wait_for_steps()
        self.process.terminate()
        assert self.process.wait(120) == 75, self.log.read_text()[-3000:]
        steps = json.loads((self.run / "summary.json").read_text())["env_steps"]
        if goal is not None:
            self.start("resume", str(self.run), f"run.stop_at={goal}", f"run.env_steps={steps + 10_000}")
            assert self.process.wait(900) == 0, self.log.read_text()[-3000:]
        summary = json.loads((self.run / "summary.json").read_text())
        assert goal is None or summary["eval_return"] >= goal, summary
        return summary

    def balance(self):
        final = newest_checkpoint(self.run)
        for shards in (final, *(kill[2] for kill in self.kills)):
            steps = [tuple(step[:2]) for _, _, held in shards for step in held.values()]
            assert len(steps) == len(set(steps)), "A step is stored twice."
            for (_, _, then), (tail, _, now) in zip(shards, final, strict=True):
                assert all(at < tail or now.get(at) == step for at, step in then.items()), "A saved step is lost."
        for tail, head, _ in final:
            assert not tail or head - tail == int(self.train[-1].partition("=")[2]) // SHARDS, "Evicted too early."
        for path in self.journals.iterdir():
            for line in path.read_text().splitlines(keepends=True):
                if line.endswith("\n"):
                    self.account(json.loads(line), final)

    def account(self, push, final):
        shard = push["shard"]
        tail, _, held = final[shard]
        if push["key"] is None:  # a retry of a push that a checkpoint had; that one was checked above
            self.counts["retried pushes that a shard dropped"] += 1
            return
        ends = [saved[shard][1] for at, shards, saved, _ in self.kills if shard in shards and at > push["sent_at"]]
        for at, step in enumerate(push["rows"], push["key"] % 2**38):
            if step is None:
                continue
            if held.get(at) == step:
                fate = "held"
            elif ends and at >= ends[0]:
                fate = "after the last checkpoint before a kill"
            else:
                assert at < tail, f"Step {step} was acknowledged at position {at} of shard {shard}, and is lost."
                fate = "evicted in their turn"
            self.counts["acknowledged steps"] += 1
            self.counts[f"acknowledged steps {fate}"] += 1

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


def soak(folder, kills, seed=0, capacity=8000, goal=GOAL):
    with contextlib.closing(Soak(folder, seed, capacity)) as harness:
        victims = [VICTIMS[i % len(VICTIMS)] for i in range(kills)]
        harness.rng.shuffle(victims)
        harness.start(*harness.train)
        for victim in victims:
            harness.kill(victim)
        summary = harness.finish(goal)
        harness.balance()
    return harness.counts, summary


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder, start = Path(tempfile.mkdtemp(prefix="distreplay-soak-")), time.monotonic()
    print(f"{machine()}\nThe run and its log are in {folder}.", flush=True)
    counts, summary = soak(folder, args.kills, args.seed)
    for name, count in sorted(counts.items()):
        print(f"{count:8,} {name}")
    print(f"The books balance, after {time.monotonic() - start:.0f} s.\n{json.dumps(summary, indent=2)}")


if __name__ == "__main__":
    main()
