"""Watch the memory of every process of a run, and of Ray's object store, once its shards are full.

python -m benchmarks.memory --minutes 20
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import machine

RUN = (
    "bitflip_her run.stop_at=null run.env_steps=1e9 replay.capacity=20_000 replay.n_step=3 "
    "checkpoint.every_seconds=20 eval.every_steps=10_000"
)


def shards_are_full(run):
    saves = sorted(run.glob("checkpoints/[0-9]*/replay.json"))
    return len(saves) > 2 and all(store["evicted"] for store in json.loads(saves[-1].read_text())["stores"])


def sample(driver, run):
    """Megabytes by process, without the pages of the object store; and the store's pages that were ever touched."""
    names = {place["pid"]: name for name, place in json.loads((run / "actors.json").read_text()).items()}
    found = defaultdict(float)
    for process in (driver, *driver.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            name = "driver" if process == driver else names.get(process.pid) or f"Ray: {process.name()}"
            for area in process.memory_maps():
                if "plasma" in area.path:
                    found["Ray's object store"] += area.pss / 1e6
                else:
                    found[name] += area.anonymous / 1e6
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = parser.parse_args().minutes * 60
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        run, samples = Path(folder, "run"), []
        command = [sys.executable, "-m", "distreplay", "train", *RUN.split(), f"run.dir={run}"]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
            try:
                while not shards_are_full(run):
                    assert driver.poll() is None
                    time.sleep(5)
                start = time.monotonic()
                while time.monotonic() - start < seconds:
                    samples.append(sample(driver, run))
                    time.sleep(10)
            finally:
                driver.terminate()
        summary = json.loads((run / "summary.json").read_text())
    print(f"{summary['env_steps']:,} steps, {summary['updates']:,} updates, {summary['restarts']} restarts")
    print("| MB | first tenth | middle | last tenth |\n|---|---|---|---|")
    for name in sorted(samples[0]):
        tenths = np.array_split([found[name] for found in samples], 10)
        print(f"| {name} | " + " | ".join(f"{np.median(tenths[i]):.1f}" for i in (0, 5, 9)) + " |")


if __name__ == "__main__":
    main()
