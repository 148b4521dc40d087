"""CPU time and bytes of each role, for a step inserted and a batch drawn, as shards and workers grow.

    python -m benchmarks.scaling states atari

Light workers are Ray actors that push ready-made episodes. CPU time is the processes' own, so it does not depend on
how many share the cores. Bytes are those of the calls' arguments and answers, pickled.
"""

import argparse
import contextlib
import functools
import os
import pickle
import time

import numpy as np
import psutil
from gymnasium import spaces

from benchmarks.common import machine
from benchmarks.frames import play
from distreplay import Episode, Prioritized, ShardedReplay
from distreplay.runtime.ray.local_cluster import LocalCluster

WORKERS = 32
LOADS = {  # the steps in a push, the pushes and batches to time, and the batch size
    "states": (200, 1280, 3000, 256),
    "atari": (100, 320, 40, 512),
}


def buffer(load, shards):
    options = {"shards": shards, "priority": Prioritized(), "n_step": 3}
    if load == "states":
        return ShardedReplay(spaces.Box(-9, 9, (17,)), spaces.Box(-1, 1, (6,)), 1_000_000, **options)
    frames = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    return ShardedReplay(frames, spaces.Discrete(6), 32_000, frame_stack={"obs": 4}, **options)


@functools.cache
def episode(load):
    steps, rng = LOADS[load][0], np.random.default_rng(0)
    if load == "states":
        obs, action = rng.random((steps + 1, 17), np.float32), rng.random((steps, 6), np.float32)
    else:
        frames = play("MsPacman", 300)[0][-steps - 1 :]
        obs, action = frames[(np.arange(steps + 1)[:, None] + np.arange(-3, 1)).clip(0)], rng.integers(6, size=steps)
    return Episode(obs=obs, action=action, reward=rng.random(steps), terminated=False), rng.lognormal(size=steps)


class Metered:
    """A link that counts the bytes through it."""

    remote = True

    def __init__(self, handle, sizes):
        self.handle, self.sizes = handle, sizes

    def call(self, method, *args):
        reply = self.handle.call(method, *args)
        self.sizes.append(len(pickle.dumps(args, 5)) + len(pickle.dumps(reply.result(), 5)))
        return reply


@contextlib.contextmanager
def metering(replay):
    handles, sizes = replay.router.handles, []
    replay.router.handles = [Metered(handle, sizes) for handle in handles]
    yield sizes
    replay.router.handles = handles


class LightWorker:
    def attach(self, replay, episode, turn):
        self.replay, self.episode = replay, episode
        replay.router.turn = turn % replay.plan.shards
        self.push(replay.plan.shards)  # so that every connection is open
        return os.getpid()

    def push(self, count):
        for _ in range(count):
            self.replay.add(*self.episode)
        self.replay.router.settle(everything=True)


def cpu_of(groups, work):
    """Seconds of each group of processes during `work`, less what they use when idle for as long."""

    def read():
        return np.array([sum(sum(process.cpu_times()[:2]) for process in group) for group in groups])

    before, start = read(), time.monotonic()
    work()
    after, seconds = read(), time.monotonic() - start
    time.sleep(2)
    return np.maximum(after - before - (read() - after) * seconds / 2, 0)


def ray_daemons():
    return [child for child in psutil.Process().children(recursive=True) if child.name() in ("raylet", "gcs_server")]


def replay_costs(load, workers):
    import ray

    steps, pushes, count, size = LOADS[load]
    print(f"\n{load}: µs of CPU, and bytes\n| shards | workers | a step: worker | shard | bytes |", end="")
    print(" a batch: learner | shards | Ray's own | all | bytes |\n" + "|---" * 10 + "|")
    daemons = ray_daemons()
    for shards in (1, 2, 4, 8, 16):
        with buffer(load, shards) as replay:
            pushers = workers[: 2 * shards]
            pids = ray.get([worker.attach.remote(replay, episode(load), i) for i, worker in enumerate(pushers)])
            actors = [psutil.Process(shard.locate().result()["pid"]) for shard in replay.router.handles]

            def insert(pushers=pushers):
                ray.get([worker.push.remote(pushes // len(pushers)) for worker in pushers])

            insert()  # the first pass pays for fresh memory
            inserting = cpu_of([list(map(psutil.Process, pids)), actors], insert) / (pushes * steps) * 1e6
            batches, errors = replay.batches(size, decode=False), np.random.default_rng(0).lognormal(size=size)

            def draw(count=count, batches=batches, errors=errors, replay=replay):
                for _ in range(count):
                    replay.update_priorities(next(batches).key, errors)

            draw(count // 8)
            drawing = cpu_of([[psutil.Process()], actors, daemons], draw) / count * 1e6
            with metering(replay) as pushed:
                replay.add(*episode(load))
            with metering(replay) as drawn:
                draw(counted := batches.staleness)  # the bundles that were under way are asked for again
                drawn.clear()
                draw(counted)
            batches.close()
            cells = [*inserting, pushed[-1] / steps, *drawing, drawing.sum(), sum(drawn) / counted]
            print(
                f"| {shards} | {len(pushers)} | " + " | ".join(f"{x:,.{int(x < 100)}f}" for x in cells) + " |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loads", nargs="+", choices=LOADS)
    loads = parser.parse_args().loads
    print(machine())
    with contextlib.closing(LocalCluster(2, 1_000_000_000)):
        import ray

        workers = [ray.remote(LightWorker).options(num_cpus=0).remote() for _ in range(WORKERS)]
        for load in loads:
            replay_costs(load, workers)


if __name__ == "__main__":
    main()
