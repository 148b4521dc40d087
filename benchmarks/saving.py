"""What a save costs: memory, bytes written the second time, and the time for which the learner stalls.

python -m benchmarks.saving --gigabytes 5
"""

import argparse
import functools
import itertools
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

from benchmarks.common import machine, memory_of
from distreplay import Episode, Prioritized, ReplayBuffer, ShardedReplay
from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.checkpoint.store import Checkpoints
from distreplay.loops.learn import Learner
from distreplay.loops.messages import AgentPlan
from distreplay.loops.settings import LearnerSettings

OBS, ACTION = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)


def peak_during(work):
    thread, peak = threading.Thread(target=work), 0
    thread.start()
    while thread.is_alive():
        peak = max(peak, memory_of(psutil.Process()))
        time.sleep(0.02)
    return peak


def add(replay, steps):
    frames = np.random.default_rng(0).integers(0, 256, (501, 84, 84), np.uint8)
    for _ in range(steps // 500):
        replay.add(Episode(obs=frames, action=np.zeros(500, int), reward=np.zeros(500), terminated=True), np.ones(500))
    len(replay)


def chunk_sizes(folder):
    return {path.name: path.stat().st_size for path in folder.glob("chunks/rows-*")}


def measure(kind, steps, folder, **options):
    with kind(OBS, ACTION, steps, frame_stack=4, priority=Prioritized(), **options) as replay:
        add(replay, steps + 1000)
        size, before, start = replay.stats()["bytes"], memory_of(psutil.Process()), time.monotonic()
        more = peak_during(functools.partial(replay.save, folder)) - before
        print(f"{kind.__name__}: {size / 1e9:.2f} GB saved in {time.monotonic() - start:.0f} s, ", end="")
        print(f"with {more / 1e6:.0f} MB more memory ({more / size:.1%}).")
        first = chunk_sizes(folder)
        add(replay, steps // 100)
        replay.save(folder)
        second = sum(size for name, size in chunk_sizes(folder).items() if name not in first)
        print(
            f"  After 1% new steps, a save wrote {second / sum(first.values()):.2%} as much, priorities aside.",
            flush=True,
        )
        if kind is ShardedReplay:
            stall(replay, folder / "checkpoints")
        held = replay.get(replay.keys()[-64:]).obs, len(replay)
    del replay
    if kind is ReplayBuffer:
        loaded = ReplayBuffer.load(folder)
        assert len(loaded) == held[1] and (loaded.get(loaded.keys()[-64:]).obs == held[0]).all()
        print("  It loads with the same size and the same newest steps.")


def stall(replay, folder):
    """As in a run: the learner copies its state, then goes on while another thread streams all shards to disk."""
    plan, handles = AgentPlan(DQNSettings(hidden=()), replay.spec.obs, replay.spec.action), replay.client.handles
    learner = Learner(plan, LearnerSettings(batch_size=32), replay.plan, handles, 256, np.random.SeedSequence(0))

    def gaps(go_on):
        times = [time.monotonic()]
        while go_on(len(times)):
            if learner.learn(1, 0.4, 1.0).metrics:
                times.append(time.monotonic())
        return [b - a for a, b in itertools.pairwise(times)]

    usual, start = np.median(gaps(lambda count: count < 40)), time.monotonic()
    state = learner.state()
    copying = time.monotonic() - start
    saver = threading.Thread(target=Checkpoints(folder).save, args=(state, {}, dict, replay.plan, handles, 1))
    saver.start()
    during = gaps(lambda _: saver.is_alive())
    print(
        f"  A Nature DQN learner stalls {copying * 1e3:.0f} ms to copy its state. While all steps are written, ", end=""
    )
    print(f"its slowest update takes {max(during) * 1e3:.0f} ms, against {usual * 1e3:.0f} ms usually.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=5)
    steps = int(parser.parse_args().gigabytes * 1e9 / 7100)
    print(machine())
    for kind, options in ((ReplayBuffer, {}), (ShardedReplay, {"shards": 2})):
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            measure(kind, steps, Path(scratch), **options)
