"""What saving costs.

    python -m benchmarks.saving save checkpoint rate --gigabytes 5

save: the time and memory of a buffer's first `save`, and the bytes of its second.
checkpoint: the time of a run's checkpoint while the journal keeps up with new steps, and how long the learner stalls.
rate: the steps a second of whole runs on Ray at the fastest that a worker goes, with and without the journal.
"""

import argparse
import contextlib
import functools
import io
import itertools
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

import distreplay
from benchmarks.common import machine, memory_of
from distreplay import Episode, Prioritized, ReplayBuffer, ShardedReplay
from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.plan import AgentPlan
from distreplay.checkpoint.store import Checkpoints
from distreplay.learning.settings import LearnerSettings
from distreplay.replay.journal.writer import Journal
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.learner_assembly import make_learner
from distreplay.runtime.ray.forkserver import ForkServer
from distreplay.runtime.ray.local_cluster import LocalCluster

ACTION = spaces.Discrete(6)
# An observation's space, the buffer's options, the bytes of a step, and the steps of an episode. The images are noise.
KINDS = {
    "images": (spaces.Box(0, 255, (4, 84, 84), np.uint8), {"frame_stack": 4}, 7100, 500),
    "vectors": (spaces.Box(0, 255, (23,)), {}, 146, 20_000),
}


def peak_during(work):
    thread, peak = threading.Thread(target=work), 0
    thread.start()
    while thread.is_alive():
        peak = max(peak, memory_of(psutil.Process()))
        time.sleep(0.02)
    return peak


def make(kind, name, gigabytes, **more):
    """Return an empty buffer, and a function that adds that many steps to it."""
    space, options, size, length = KINDS[name]
    replay = kind(space, ACTION, int(gigabytes * 1e9 / size), priority=Prioritized(), **options, **more)
    shape = space.shape[1:] if options else space.shape
    obs = np.random.default_rng(0).integers(0, 256, (length + 1, *shape)).astype(space.dtype)
    episode = Episode(obs=obs, action=np.zeros(length, int), reward=np.zeros(length), terminated=True)

    def add(steps):
        for _ in range(max(steps // length, 1)):
            replay.add(episode, np.ones(length))
        len(replay)

    return replay, add


def segment_sizes(folder):
    return {path.name: path.stat().st_size for path in folder.glob("chunks/rows-*")}


def save(folder, args):
    for kind, options in ((ReplayBuffer, {}), (ShardedReplay, {"shards": 2})):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            save_one(*make(kind, "images", args.gigabytes, **options), Path(scratch))


def save_one(replay, add, folder):
    with replay:
        add(replay.capacity + 1000)
        size, before, start = replay.stats()["bytes"], memory_of(psutil.Process()), time.monotonic()
        more = peak_during(functools.partial(replay.save, folder)) - before
        print(f"{type(replay).__name__}: {size / 1e9:.2f} GB saved in {time.monotonic() - start:.0f} s, ", end="")
        print(f"with {more / 1e6:.0f} MB more memory ({more / size:.1%}).")
        first = segment_sizes(folder)
        add(replay.capacity // 100)
        replay.save(folder)
        second = sum(size for name, size in segment_sizes(folder).items() if name not in first)
        print(f"  After 1% new steps, a save wrote {second / sum(first.values()):.2%} as much, priorities aside.")
        held = replay.get(replay.keys()[-64:]).obs, len(replay)
    if type(replay) is ReplayBuffer:
        start, loaded = time.monotonic(), ReplayBuffer.load(folder)
        assert len(loaded) == held[1] and (loaded.get(loaded.keys()[-64:]).obs == held[0]).all()
        print(f"  It loads in {time.monotonic() - start:.0f} s, with the same size and newest steps.", flush=True)


def checkpoint(folder, args):
    for name in args.kinds:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            checkpoint_one(name, *make(ShardedReplay, name, args.gigabytes, shards=2), Checkpoints(Path(scratch)))


def checkpoint_one(name, replay, add, checkpoints):
    """As in a run: the learner copies its state, and goes on while another thread writes the checkpoint."""
    with replay:
        plan, handles = AgentPlan(DQNSettings(), replay.spec.obs, replay.spec.action), replay.router.handles
        learner = make_learner(
            agent=plan,
            settings=LearnerSettings(batch_size=32),
            replay=replay.plan,
            shards=handles,
            seed=np.random.SeedSequence(0),
            max_staleness=256,
        )
        checkpoints.save(learner.state(), {}, dict, replay.plan, handles, 1, opening=True)
        for handle in handles:
            handle.call(Shard.acknowledge, 0)
        with contextlib.closing(Journal(checkpoints.segments, len(handles), handles.__getitem__)) as journal:
            journal.start()
            start = time.monotonic()
            add(replay.capacity)
            replay.flush()
            size, filling = replay.stats()["bytes"], time.monotonic() - start
            print(f"{size / 1e9:.2f} GB of {name}, {len(replay):,} steps, went through the journal in {filling:.0f} s.")

            def gaps(go_on):
                times = [time.monotonic()]
                while go_on(len(times)):
                    if learner.learn(1, 0.4, 1.0).metrics:
                        times.append(time.monotonic())
                return [b - a for a, b in itertools.pairwise(times)]

            def write(state, start):
                checkpoints.save(state, {}, dict, replay.plan, handles, 1)
                seconds.append(time.monotonic() - start)

            usual, during, seconds = np.median(gaps(lambda count: count < 20)), [], []
            for _ in range(5):
                add(3000)  # a second of Atari, which the journal has yet to write
                start = time.monotonic()
                (saver := threading.Thread(target=write, args=(learner.state(), start))).start()
                during += gaps(lambda _, saver=saver: saver.is_alive())
        print(f"  Five checkpoints took {', '.join(f'{one:.2f}' for one in seconds)} s.", end=" ")
        print(f"The slowest update meanwhile took {max(during) * 1e3:.0f} ms, against {usual * 1e3:.0f}.", flush=True)


def steps_a_second(folder, seconds, *overrides):
    """Of one run, as the slope of its steps over time, from a second after they begin."""
    points = []

    def watch(event):
        if event["event"] == "metrics" and event["env_steps"] > 20_000:
            points.append((time.monotonic(), event["env_steps"]))
        return bool(points) and points[-1][0] - points[0][0] > 1 + seconds

    options = "run.env_steps=1e12 run.stop_at=null eval.every_steps=1e12 run.log_seconds=0.2"
    with tempfile.TemporaryDirectory(dir=folder) as scratch, contextlib.redirect_stdout(io.StringIO()):
        distreplay.train("cartpole_vector", *options.split(), *overrides, f"run.dir={scratch}", callbacks=[watch])
    kept = [point for point in points if 1 < point[0] - points[0][0] <= 1 + seconds]
    return statistics.linear_regression(*zip(*kept, strict=True)).slope


def rate(folder, args):
    """With no rate limit. The learner either waits for a `min_size` that never comes, or takes the other core."""
    learners = {"idle": "replay.min_size=1e11", "busy": "replay.min_size=10_000"}
    with contextlib.closing(ForkServer()) as forks, contextlib.closing(LocalCluster(8, python=forks.executable)):
        for name in args.learners:
            rates = {"false": [], "true": []}
            for _, journal in itertools.product(range(args.rounds), rates):
                overrides = "learner.updates_per_step=null", learners[name], f"replay.journal={journal}", *args.set
                rates[journal].append(steps_a_second(folder, args.seconds, *overrides))
            without, journaled = map(statistics.median, rates.values())
            print(f"With the learner {name}: {without:,.0f} steps a second without the journal, ", end="")
            print(
                f"and {journaled:,.0f} with it ({journaled / without - 1:+.1%}). Each run: {rounded(rates)}", flush=True
            )


def rounded(rates):
    return {journal: [round(one) for one in found] for journal, found in rates.items()}


def main():
    parts = {"save": save, "checkpoint": checkpoint, "rate": rate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default, all")
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS), help="for checkpoint")
    parser.add_argument("--learners", nargs="+", choices=["idle", "busy"], default=["idle", "busy"], help="for rate")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for the runs of rate")
    parser.add_argument("--seconds", type=float, default=4, help="of each run of rate")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"There is no part {unknown.pop()!r}.")
    print(machine())
    for part in args.parts or parts:
        parts[part](Path(), args)


if __name__ == "__main__":
    main()
