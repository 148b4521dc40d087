"""Damage spools at random, under a cap on memory. Each must give the right values or a clear refusal.

    python -m benchmarks.faults.spool [SECONDS] [FIRST_SEED]

A case records some episodes, damages up to three of the spool's files, and reads it. One in ten does that to the
stored spool of release 0.3 instead. That has no checks, so it must only be read without a crash.
"""

import logging
import resource
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from distreplay.client.format_1 import read_description
from distreplay.client.spool import Spool
from distreplay.core.errors import InputError
from tests.support.spool_fuzz import RUN_ID, drain, mutated, run_case

MEMORY_BYTES = 1_500_000_000
OLD_SPOOL = Path(__file__).parents[2] / "tests/checkpoint/stored/0.3.0/robots/walk/spool"


def run_old_case(seed, folder):
    rng = np.random.default_rng(seed)
    shutil.copytree(OLD_SPOOL, folder)
    run = replace(read_description((folder / "run.json").read_bytes()), id=RUN_ID, began_without_id=True)
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    path = list(files)[rng.integers(len(files))]
    path.write_bytes(mutated(rng, files[path], list(files.values())) or b"")
    spool = Spool(folder, 10**9)
    try:
        spool.use_for(run)
        list(drain(spool))
    except InputError:
        return "old: refused"
    finally:
        spool.close()
    return "old: read"


def main(seconds, seed):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    outcomes = Counter()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcomes[(run_case if seed % 10 else run_old_case)(seed, Path(scratch, "spool"))] += 1
            except Exception:
                outcomes["FAILED"] += 1
                print(f"Seed {seed}: {traceback.format_exc(limit=-2)}", flush=True)
        seed += 1
    print(f"{outcomes.total():,} cases in {seconds:g} s: {dict(outcomes)}")
    return 1 if outcomes["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 600, int(sys.argv[2]) if sys.argv[2:] else 0))
