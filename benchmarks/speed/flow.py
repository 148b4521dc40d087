"""How soon thousands of envs lead to an update, and what their short pieces take in memory.

    python -m benchmarks.speed.flow

`first` trains on Ray with 4,096 envs that cost almost nothing, and whose episodes all take 1,000 steps. It gives the
steps of each env from `replay.min_size` until the first update was reported, and the steps that the replay lacks at
the end. `memory` has one worker store the same random steps twice: in its shortest pieces, and as whole episodes.
"""

import argparse
import tempfile

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

import distreplay
from benchmarks.common import machine
from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.preflight import prepare
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.rpc import LocalHandle
from distreplay.core.snapshot import Snapshot, Weights
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.assembly import make_worker

ENVS = 4096
EPISODE_STEPS = 1000
NOISE = "env.id=benchmarks.speed.flow:Noise env.vector=true"
BASE = f"{NOISE} agent.hidden=[64,64] eval.episodes=1 eval.every_steps=1e9 run.log_seconds=0.001 run.stop_at=null"
BASE += " eval.confirm_episodes=0"
RUNS = (
    "agent.name=sac replay.min_size=1000 learner.updates_per_step=0.002",
    "agent.name=xqc replay.min_size=1000 learner.updates_per_step=0.002",
    "agent.name=sac replay.min_size=100_000 learner.updates_per_step=null",
    "agent.name=xqc replay.min_size=100_000 learner.updates_per_step=0.0005 replay.n_step=3",
    "agent.name=xqc replay.min_size=10_000 learner.updates_per_step=0.002 replay.n_step=3 env.frame_stack=4",
)
STORES = (
    f"halfcheetah_sac {NOISE}",
    f"halfcheetah_sac {NOISE} replay.n_step=3",
    f"halfcheetah_sac {NOISE} replay.n_step=3 env.frame_stack=4",
    f"halfcheetah_sac {NOISE} replay.n_step=3 env.frame_stack=4 env.kwargs.camera=true",
    "pixels_drq",
    "atari_btr env.id=ALE/Pong-v5",
)


class Noise(VectorEnv):
    """Observes 48 random numbers. With `camera`, it sees one moving dot, on a background of each episode's own."""

    def __init__(self, num_envs, camera=False):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = spaces.Box(0, 255, (48, 48, 3), np.uint8) if camera else spaces.Box(0, 1, (48,))
        self.single_action_space = spaces.Box(-1, 1, (12,))
        self._camera = camera

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        if self._camera:
            self._backgrounds = self.np_random.integers(255, size=(self.num_envs, 48, 48, 3), dtype=np.uint8)
        return self._observe(), {}

    def step(self, actions):
        none = np.zeros(self.num_envs, bool)
        if self._steps == EPISODE_STEPS:
            return self.reset()[0], np.zeros(self.num_envs), none, none, {}
        self._steps += 1
        return self._observe(), 1 - np.square(actions).mean(1), none, none | (self._steps == EPISODE_STEPS), {}

    def _observe(self):
        if not self._camera:
            return self.np_random.random((self.num_envs, 48), np.float32)
        frames = self._backgrounds.copy()
        frames[:, self._steps // 48, self._steps % 48] = 255
        return frames


def first_update(line):
    """Return the steps of each env from `min_size` to the first update, and the steps that the replay lacks."""
    min_size = load_config({}, f"{NOISE} {line}".split()).replay.min_size
    before = []  # the run's steps, at each report without an update

    def watch(event):
        if event["event"] == "metrics" and not event["updates"]:
            before.append(event["env_steps"])

    with tempfile.TemporaryDirectory() as folder:
        overrides = f"{BASE} {line} workers.envs={ENVS} run.env_steps={min_size + 64 * ENVS} run.dir={folder}/run"
        summary = distreplay.train({}, *overrides.split(), callbacks=[watch])
    return (before[-1] - min_size) / ENVS, summary["env_steps"] - summary["replay_size"]


def bytes_per_step(setup, piece_steps):
    """Have a worker store 1,000 steps of each env."""
    shards = [Shard(plan) for plan in setup.replay.shard_plans(setup.seed("shard"))]
    worker = make_worker(
        env=setup.env,
        agent=setup.agent,
        settings=setup.config.workers,
        replay=setup.replay,
        piece_steps=piece_steps,
        shards=[LocalHandle(shard) for shard in shards],
        seed=setup.seed("worker"),
    )
    snapshot = Snapshot.of(Weights(0, make_agent(setup.agent, TorchStream(0)).weights()))
    for _ in range(EPISODE_STEPS // 10):
        if error := worker.collect(Lease(10 * setup.config.workers.envs, 0, 600), snapshot).error:
            raise error
    worker.finish()
    worker.close()
    stats = [shard.stats() for shard in shards]
    return sum(one["bytes"] for one in stats) / sum(one["size"] for one in stats)


def memory(line):
    """Return the steps of the shortest piece, and the bytes of a step in such pieces and in whole episodes."""
    preset, *overrides = line.split()
    overrides += ["workers.envs=8", "learner.slack=1", "learner.updates_per_step=1", "workers.first_priorities=false"]
    setup = prepare(load_config(preset, overrides).resolved())
    return setup.piece_steps, bytes_per_step(setup, setup.piece_steps), bytes_per_step(setup, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=["first", "memory"], default=["first", "memory"])
    parts = parser.parse_args().parts
    print(machine())
    if "first" in parts:
        found = {line: first_update(line) for line in RUNS}
        print("\n| run | steps of each env after min_size | steps not in the replay |\n" + "|---" * 3 + "|")
        for line, (steps, lacking) in found.items():
            print(f"| `{line}` | {steps:.1f} | {lacking:,} |")
    if "memory" in parts:
        print("\n| run | steps in a piece | bytes a step | in whole episodes | ratio |\n" + "|---" * 5 + "|")
        for line in STORES:
            steps, pieces, whole = memory(line)
            print(f"| `{line}` | {steps} | {pieces:,.0f} | {whole:,.0f} | {pieces / whole:.2f} |", flush=True)


if __name__ == "__main__":
    main()
