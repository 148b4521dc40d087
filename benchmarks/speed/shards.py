"""The CPU that a batch takes from 16 Ray shards and from 2, over all processes.

    python -m benchmarks.speed.shards

The load is `states` of benchmarks/scaling.py: prioritized 3-step batches of 256, whose priorities are written back.
"""

import argparse
import contextlib
import time
from statistics import median

import numpy as np
import psutil

from benchmarks.common import machine
from benchmarks.scaling import LOADS, buffer, cpu_of, episode, ray_daemons
from distreplay.runtime.ray.local_cluster import LocalCluster

SHARDS = (2, 16)
ROLES = ("learner", "shards", "Ray's own")
_, PUSHES, _, BATCH = LOADS["states"]


class Side:
    """A filled buffer, and one client that draws from it."""

    def __init__(self, replay):
        for _ in range(2 * PUSHES):
            replay.add(*episode("states"))
        replay.flush()
        actors = [psutil.Process(shard.locate().result()["pid"]) for shard in replay.router.handles]
        self.groups = [[psutil.Process()], actors, ray_daemons()]
        self.replay = replay
        self.batches = replay.batches(BATCH)
        self.errors = np.random.default_rng(0).lognormal(size=BATCH)
        self.drawn = 0

    def draw(self, seconds):
        self.drawn = 0
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for _ in range(1000):
                self.replay.update_priorities(next(self.batches).key, self.errors)
            self.drawn += 1000
        self.replay.flush()  # so that the work which is under way counts too

    def turn(self, seconds):
        """Return each role's µs of CPU for a batch."""
        return cpu_of(self.groups, lambda: self.draw(seconds)) / self.drawn * 1e6


def measure(turns=3, seconds=20.0):
    """Return for each number of shards its µs of CPU for a batch, by turn and role."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(LocalCluster(2, 1_000_000_000)))
        sides = {shards: Side(stack.enter_context(buffer("states", shards))) for shards in SHARDS}
        for side in sides.values():
            side.draw(1)
        rounds = [{shards: side.turn(seconds) for shards, side in sides.items()} for _ in range(turns)]
    return {shards: np.array([found[shards] for found in rounds]) for shards in SHARDS}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    found = measure(**vars(parser.parse_args()))
    print(machine())
    for shards, turns in found.items():
        roles = ", ".join(f"{role} {median(values):.0f}" for role, values in zip(ROLES, turns.T, strict=True))
        print(f"{shards} shards: {turns.sum(1).round().tolist()} µs of CPU for a batch ({roles})")
    few, many = (median(turns.sum(1)) for turns in found.values())
    print(f"{many / few:.2f} times as much")


if __name__ == "__main__":
    main()
