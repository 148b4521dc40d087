"""Send SIGKILLs at random to a run's workers, shards, learner, evaluator, nodes and whole, then balance the books.

    python -m benchmarks.soak --kills 200 --nodes 3
    python -m benchmarks.soak --kills 50 --on-learner 2

The env numbers its steps. Every step that a worker saw acknowledged must be stored exactly once. A finished episode
may be lost only with its own worker, and only if it ended in the 3 s before that kill, or before a shard went down
that had not come back by then. The `nodes` are killed last, when the run is resumed on a local cluster of three.

With `--on-learner`, that many learners each have a shard and a worker in their process, and one more worker pushes to
those shards from a process of its own. A kill of any of the three is then one of all that are beside the learners.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.common import machine
from tests.support.soak import soak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--nodes", type=int, default=0, help="how many nodes to kill, after the other kills")
    parser.add_argument(
        "--on-learner", type=int, nargs="?", const=1, default=0, help="how many learners, each with a shard and envs"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder, start = Path(tempfile.mkdtemp(prefix="distreplay-soak-")), time.monotonic()
    print(f"{machine()}\nThe run and its log are in {folder}.", flush=True)

    def report(count):
        if not count % 20:
            print(f"{count} kills after {time.monotonic() - start:.0f} s", flush=True)

    counts, summary = soak(folder, args.kills, args.seed, args.nodes, report=report, on_learner=args.on_learner)
    for name, count in sorted(counts.items()):
        print(f"{count:10,} {name}")
    print(f"The books balance, after {time.monotonic() - start:.0f} s.\n{json.dumps(summary, indent=2)}")


if __name__ == "__main__":
    main()
