"""Fuzz the reader of outside actors' messages, under a cap on memory.

    python -m benchmarks.faults.messages --seconds 600

Each message must be refused with an `InputError`, or give the rows that the safetensors library finds in it.
"""

import argparse
import resource
import sys
import time
import traceback
import warnings
from collections import Counter

import psutil

from tests.support.message_fuzz import Fuzzer

ROOM_BYTES = 500_000_000  # of address space, beyond what the process has once its kernels are loaded
WARM_CASES = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)
    fuzzer = Fuzzer()
    results: Counter[str] = Counter()
    deadline = time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        if results.total() == WARM_CASES:
            cap = psutil.Process().memory_info().vms + ROOM_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        seed = options.first_seed + results.total()
        try:
            results[fuzzer.case(seed)] += 1
        except Exception:
            results["FAILED"] += 1
            print(f"Seed {seed}: {traceback.format_exc()}", flush=True)
    print(f"{results.total():,} cases: {dict(results)}")
    sys.exit(bool(results["FAILED"]))


if __name__ == "__main__":
    main()
