"""What images take in a buffer, on the wire and on disk.

    python -m benchmarks.frames sizes link disk

`sizes` stores random play of five Atari games, and noise. `link` draws those games from two shards on another Ray
node, over 1 Gbit/s between network namespaces; it needs root and `tc`. `disk` fills one shard with 8 GB of noise.
"""

import argparse
import os
import pickle
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

from benchmarks.common import machine
from distreplay import Episode, Prioritized, ReplayBuffer, ShardedReplay
from distreplay.learning.hardware import keep_freed_memory
from distreplay.replay.storage.drawing import DrawRequest
from distreplay.replay.storage.shard import Shard
from tests.support.cluster import Cluster, laptop_and_network

GAMES = "Pong", "Breakout", "MsPacman", "Seaquest", "BeamRider"
STACKS, ACTIONS = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18)
OPTIONS = {"frame_stack": 4, "n_step": 3, "priority": Prioritized()}
BATCH, LINK_SECONDS, DISK_BYTES = 512, 5, 8 * 10**9
DRAWN_FROM = 200_000  # steps, by adding the episodes again, so that a batch's transitions seldom share a frame


def play(game, steps):
    """The frames of each episode of random play, as `atari_apex` sees them. The last episode is cut short."""
    from distreplay.envs.build import EnvFactory
    from distreplay.envs.settings import EnvSettings

    with EnvFactory(EnvSettings(id=f"ALE/{game}-v5", atari=True))() as env:
        env.action_space.seed(0)
        episodes = [[env.reset(seed=0)[0]]]
        for left in reversed(range(steps)):
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            episodes[-1].append(obs)
            if left and (terminated or truncated):
                episodes.append([env.reset()[0]])
    return [np.array(frames).reshape(-1, 84, 84) for frames in episodes]


def noise(steps, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes((steps + 1) * 84 * 84), np.uint8).reshape(-1, 84, 84)


def add(replay, frames):
    steps = len(frames) - 1
    replay.add(Episode(obs=frames, action=np.zeros(steps, int), reward=np.zeros(steps), terminated=False))


def sizes(steps):
    keep_freed_memory()  # as a learner does
    content = {**{game: play(game, steps) for game in GAMES}, "noise": [noise(steps)]}
    print("| | compress | bytes a step | MB a batch on the wire | µs to add a step | ms to draw a batch |")
    print("|---" * 6 + "|")
    for name, episodes in content.items():
        for compress in ("auto", "zstd", "none") if name == GAMES[0] else ("auto", "zstd"):
            warm, replay = (ReplayBuffer(STACKS, ACTIONS, DRAWN_FROM, compress=compress, **OPTIONS) for _ in range(2))
            add(warm, episodes[0][:100])
            start = time.perf_counter()
            for frames in episodes:
                add(replay, frames)
            adding = (time.perf_counter() - start) / steps
            check_every_frame(replay, episodes)
            size = replay.stats()["bytes"] / len(replay)
            for frames in episodes * (DRAWN_FROM // steps - 1):
                add(replay, frames)
            answer = replay.router.handles[0].call(Shard.draw, DrawRequest("main"), BATCH).result()
            draws = [seconds(replay.sample, BATCH) for _ in range(15)]
            print(
                f"| {name} | {compress} | {size:,.0f} | "
                f"{len(pickle.dumps(answer, 5)) / 1e6:.2f} | {adding * 1e6:.0f} | {np.median(draws) * 1e3:.1f} |",
                flush=True,
            )


def check_every_frame(replay, episodes):
    keys = replay.keys()
    assert len(keys) == sum(len(frames) - 1 for frames in episodes)
    for part in np.split(keys, range(BATCH, len(keys), BATCH)):
        batch = replay.get(part)
        for episode, step, obs, next_obs in zip(batch.episode, batch.step, batch.obs, batch.next_obs, strict=True):
            frames = episodes[episode]
            for stack, last in ((obs, step), (next_obs, min(step + 3, len(frames) - 1))):
                assert np.array_equal(stack, frames[np.arange(last - 3, last + 1).clip(0)])


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def link(steps):
    with tempfile.TemporaryDirectory() as folder, laptop_and_network(Path(folder)) as (_, network):
        cluster = Cluster(network)
        (far,) = cluster.add(("shards", "--num-cpus=2"))
        np.savez(cluster.head.folder / "games.npz", *(frames for game in GAMES for frames in play(game, steps)))
        far.limit_rate("1gbit")
        code = "from benchmarks.frames import draw_over_link; draw_over_link()"
        status, output = cluster.head.run(sys.executable, "-c", code, PYTHONPATH=str(Path(__file__).parents[1]))
        print(output)
        assert not status


def draw_over_link():
    """Runs on the head, which offers no CPUs. So the shards, which ask for one each, are on the other node."""
    import ray

    from distreplay.replay.plan import BufferPlan
    from distreplay.replay.routing.shard_router import ShardRouter
    from distreplay.replay.spec import Spec
    from distreplay.runtime.ray.actor_handles import spawn

    keep_freed_memory()
    ray.init("auto", logging_level="error", runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}})
    episodes, shards = list(np.load("games.npz").values()), [spawn("shard", num_cpus=1) for _ in range(2)]
    print("| compress | batches a second | MB received a batch | Mbit/s |\n|---|---|---|---|")
    for compress in ("none", "auto", "zstd"):
        plan = BufferPlan(Spec.of(STACKS, ACTIONS, compress=compress, **OPTIONS), None, DRAWN_FROM, 2)
        for shard, shard_plan in zip(shards, plan.shard_plans(np.random.SeedSequence(0)), strict=True):
            shard.create(Shard, shard_plan).result()
        replay = ReplayBuffer.attach(plan, ShardRouter(shards, 2))
        for frames in episodes * (DRAWN_FROM // sum(map(len, episodes))):
            add(replay, frames)
        replay.router.settle(everything=True)
        batches = replay.batches(BATCH)
        for _ in range(4):
            next(batches)
        count, before, start = 0, received(), time.monotonic()
        while (taken := time.monotonic() - start) < LINK_SECONDS:
            replay.update_priorities(next(batches).key, np.ones(BATCH))
            count += 1
        size = received() - before
        print(f"| {compress} | {count / taken:.1f} | {size / count / 1e6:.2f} | {8 * size / taken / 1e6:.0f} |")
        batches.close()


def received():
    return psutil.net_io_counters(pernic=True)["tun0"].bytes_recv


def disk(_):
    episodes = -(-DISK_BYTES // noise(1000).nbytes)
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        ShardedReplay(STACKS, ACTIONS, 1001 * episodes, shards=1, disk=folder, **OPTIONS) as replay,
    ):
        pid, frames = replay.router.handles[0].locate().result()["pid"], noise(1000)
        free, start = shutil.disk_usage(folder).free, time.monotonic()
        for number in range(episodes + 20):  # the last ones evict
            add(replay, frames + np.uint8(number % 256))
        stats, taken = replay.stats(), time.monotonic() - start
        print(
            f"{stats['size']:,} steps, {stats['bytes'] / 1e9:.2f} GB, added at {stats['added'] / taken:,.0f} a second"
        )
        print(f"The disk has {(free - shutil.disk_usage(folder).free) / 1e9:.2f} GB less free.")
        (file,) = (path for path in Path(f"/proc/{pid}/fd").iterdir() if "frames-" in os.path.realpath(path))
        for cached in (True, False):
            times = []
            for _ in range(10):
                if not cached:
                    with file.open("rb") as opened:
                        os.fsync(opened.fileno())
                        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                start = time.perf_counter()
                batch = replay.sample(BATCH)
                times.append(time.perf_counter() - start)
                assert np.array_equal(batch.obs[:, -1], frames[batch.step] + batch.episode.astype("u1")[:, None, None])
            print(f"A batch of {BATCH} from {'the page cache' if cached else 'disk'}: {np.median(times) * 1e3:.0f} ms")
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        peak, own = (int(status[name].split()[0]) * 1024 / 1e6 for name in ("VmHWM", "RssAnon"))
        print(f"The shard's own memory: {own:.0f} MB. Its peak, with libraries and Ray's object store: {peak:.0f} MB.")


def main():
    parts = {part.__name__: part for part in (sizes, link, disk)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--steps", type=int, default=10_000, help="of each game")
    given = parser.parse_args()
    print(machine(), flush=True)
    for name in given.parts:
        parts[name](given.steps)


if __name__ == "__main__":
    main()
