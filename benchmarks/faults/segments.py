"""Fuzz the segment reader under a cap on memory: python -m benchmarks.faults.segments --seconds 600

Each case damages one segment of a stored buffer and reads it. Some then load the whole buffer, frames included.
"""

import argparse
import faulthandler
import itertools
import logging
import random
import resource
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil

from tests.support.segment_damage import SAMPLES, Target

SPARE_BYTES = 500_000_000  # of address space, over what the sound samples need
LOAD_SHARE = 0.2
HANG_SECONDS = 120


def fuzz(scratch, first_seed, seconds):
    targets = [Target(sample, scratch / "sound") for sample in SAMPLES]
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    outcomes = Counter()
    deadline = time.monotonic() + seconds
    for seed in itertools.count(first_seed):
        if time.monotonic() > deadline:
            return outcomes
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        rng = random.Random(seed)
        index = rng.randrange(len(targets))
        try:
            outcomes[targets[index].try_one(rng, load=rng.random() < LOAD_SHARE)] += 1
        except Exception:
            outcomes["FAILED"] += 1
            print(f"Seed {seed}, in {SAMPLES[index]}:\n{traceback.format_exc(-3)}", flush=True)
            targets[index] = Target(SAMPLES[index], scratch / str(seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    options = parser.parse_args()
    faulthandler.enable()
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        found = fuzz(Path(folder), options.seed, options.seconds)
    print(f"{found.total():,} cases: {dict(sorted(found.items()))}")
    raise SystemExit(bool(found["FAILED"]))
