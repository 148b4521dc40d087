"""Time a batch of 256 against cpprb and Stable-Baselines3, in one run. Needs the bench and robotics extras.

python -m benchmarks.replay
"""

import gc

import cpprb
import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.common import machine, race
from distreplay import Episode, Hindsight, Prioritized, ReplayBuffer, ShardedReplay
from distreplay.envs.build import make_env
from distreplay.envs.settings import EnvSettings

BATCH, STEPS, GOAL_STEPS = 256, 1_000_000, 200_000
OBS, ACTION = spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,))


def episodes():
    """1,000 episodes of 1,000 steps, each with its first priorities."""
    rng = np.random.default_rng(0)
    for _ in range(STEPS // 1000):
        obs, action = rng.random((1001, 17), np.float32), rng.random((1000, 6), np.float32)
        yield Episode(obs=obs, action=action, reward=rng.random(1000), terminated=False), rng.lognormal(size=1000)


def filled(kind, **options):
    replay = kind(OBS, ACTION, STEPS + STEPS // 1000, priority=Prioritized(0.6), seed=0, **options)
    for episode, priorities in episodes():
        replay.add(episode, priorities)
    assert len(replay) == STEPS
    return replay


def prioritized():
    warm = ReplayBuffer(OBS, ACTION, 2000, priority=Prioritized())  # loads the kernels, which are not the steps'
    warm.add(*next(episodes()))
    before = psutil.Process().memory_info().rss
    local = filled(ReplayBuffer)
    gc.collect()
    print(f"1M steps of 17 + 6 floats take {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB of memory.")

    fields = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "next_obs": {"shape": 17}, "done": {}}
    peer = cpprb.PrioritizedReplayBuffer(STEPS, fields, alpha=0.6)
    for e, priorities in episodes():
        peer.add(
            obs=e.obs[:-1], act=e.action, rew=e.reward, next_obs=e.obs[1:], done=np.zeros(1000), priorities=priorities
        )
    errors = np.random.default_rng(1).lognormal(size=BATCH)
    with filled(ShardedReplay, shards=2) as sharded:
        batches = sharded.batches(BATCH, 0.4)
        contenders = {
            "cpprb": lambda: peer.update_priorities(peer.sample(BATCH, beta=0.4)["indexes"], errors),
            "ReplayBuffer": lambda: local.update_priorities(local.sample(BATCH, 0.4).key, errors),
            "ShardedReplay.batches, 2 shards": lambda: sharded.update_priorities(next(batches).key, errors),
            "ShardedReplay.sample, 2 shards": lambda: sharded.update_priorities(sharded.sample(BATCH).key, errors),
        }
        blocking = dict([contenders.popitem()])
        show("Draw by priority and write 256 priorities", race(contenders, 4000) | race(blocking, 200))


def hindsight():
    env, rng = make_env(EnvSettings(id="FetchPush-v4")), np.random.default_rng(0)
    space, reward = env.observation_space, env.unwrapped.compute_reward
    ours = ReplayBuffer(space, env.action_space, GOAL_STEPS + GOAL_STEPS // 50, hindsight=Hindsight(reward), seed=0)
    peer = HerReplayBuffer(GOAL_STEPS, space, env.action_space, DummyVecEnv([lambda: env]), device="cpu")
    for _ in range(GOAL_STEPS // 50):
        obs, action = {key: rng.random((51, *space[key].shape)) for key in space}, rng.random((50, 4), np.float32)
        ours.add(Episode(obs=obs, action=action, reward=-np.ones(50), terminated=False))
        for t in range(50):
            now, then = ({key: value[i : i + 1] for key, value in obs.items()} for i in (t, t + 1))
            peer.add(now, then, action[t : t + 1], -np.ones(1), np.array([t == 49]), [{"TimeLimit.truncated": t == 49}])
    contenders = {"Stable-Baselines3": lambda: peer.sample(BATCH), "ReplayBuffer": lambda: ours.sample(BATCH)}
    show("Draw with future goals, 200k FetchPush-shaped steps", race(contenders, 1000))


def show(title, seconds):
    """The peer comes first."""
    peer = next(iter(seconds.values()))
    print(title)
    for name, time in seconds.items():
        print(f"  {name:34} {time * 1e6:6.0f} µs  {peer / time:5.2f}×", flush=True)


if __name__ == "__main__":
    print(machine())
    prioritized()
    hindsight()
