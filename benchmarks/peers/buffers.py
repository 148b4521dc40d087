"""`python buffers.py CONTENDER` fills a buffer, then for each number on its input times that many calls."""

import sys
import time

import numpy as np

BATCH, STEPS, LENGTH, GOAL_STEPS, ALPHA, BETA = 256, 1_000_000, 1000, 200_000, 0.6, 0.4
RNG = np.random.default_rng(0)
ERRORS = RNG.lognormal(size=BATCH)


def episodes(steps=STEPS):
    """Of 17 + 6 floats: observations, actions, rewards and first priorities."""
    for _ in range(steps // LENGTH):
        arrays = (RNG.random(shape, np.float32) for shape in ((LENGTH + 1, 17), (LENGTH, 6), LENGTH))
        yield *arrays, RNG.lognormal(size=LENGTH)


def goal_episodes(space):
    for _ in range(GOAL_STEPS // 50):
        yield {key: RNG.random((51, *space[key].shape)) for key in space}, RNG.random((50, 4), np.float32)


def ours(steps=STEPS, **options):
    from gymnasium.spaces import Box

    from distreplay import Episode, Prioritized, ReplayBuffer, ShardedReplay

    kind, spaces = ShardedReplay if options else ReplayBuffer, (Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,)))
    replay = kind(*spaces, steps + steps // LENGTH, priority=Prioritized(ALPHA), seed=0, **options)

    def add(obs, action, reward, priorities):
        replay.add(Episode(obs=obs, action=action, reward=reward, terminated=False), priorities)

    for episode in episodes(steps):
        add(*episode)
    assert len(replay) == steps
    return replay, add


def distreplay(steps=STEPS, **options):
    replay, _ = ours(steps, **options)
    return lambda: replay.update_priorities(replay.sample(BATCH, BETA).key, ERRORS)


def distreplay_10m():
    return distreplay(10 * STEPS)


def distreplay_shards():
    replay, _ = ours(shards=2)
    batches = replay.batches(BATCH, BETA)
    return lambda: replay.update_priorities(next(batches).key, ERRORS)


def distreplay_shards_blocking():
    return distreplay(shards=2)


def distreplay_shards_sample():
    replay, _ = ours(shards=2)
    return lambda: replay.sample(BATCH, BETA)


def distreplay_insert():
    (_, add), episode = ours(), next(episodes())
    return lambda: add(*episode)


def filled_cpprb():
    from cpprb import PrioritizedReplayBuffer

    fields = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "next_obs": {"shape": 17}, "done": {}}
    peer, done = PrioritizedReplayBuffer(STEPS, fields, alpha=ALPHA), np.zeros(LENGTH, np.float32)

    def add(obs, action, reward, priorities):
        peer.add(obs=obs[:-1], act=action, rew=reward, next_obs=obs[1:], done=done, priorities=priorities)
        peer.on_episode_end()

    for episode in episodes():
        add(*episode)
    return peer, add


def cpprb():
    peer, _ = filled_cpprb()
    return lambda: peer.update_priorities(peer.sample(BATCH, beta=BETA)["indexes"], ERRORS)


def cpprb_insert():
    (_, add), episode = filled_cpprb(), next(episodes())
    return lambda: add(*episode)


def tianshou():
    from tianshou.data import Batch, PrioritizedReplayBuffer

    obs, action, reward, priorities = zip(*episodes(), strict=True)
    ends = np.arange(STEPS) % LENGTH == LENGTH - 1
    columns = {"obs": [o[:-1] for o in obs], "obs_next": [o[1:] for o in obs], "act": action, "rew": reward}
    columns = {name: np.concatenate(parts) for name, parts in columns.items()}
    peer = PrioritizedReplayBuffer(STEPS, alpha=ALPHA, beta=BETA)
    peer.set_batch(Batch(**columns, terminated=np.zeros(STEPS, bool), truncated=ends, done=ends))
    peer._size = STEPS  # as its own `from_data` does: `add` takes one step at a time
    peer.update_weight(np.arange(STEPS), np.concatenate(priorities))
    return lambda: peer.update_weight(peer.sample(BATCH)[1], ERRORS)


def torchrl(on_ray=False):
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, RayReplayBuffer, ReplayBuffer

    def sampler():
        return PrioritizedSampler(STEPS, ALPHA, BETA)

    if on_ray:
        start_ray()
        peer = RayReplayBuffer(storage=lambda: LazyTensorStorage(STEPS), sampler=sampler, batch_size=BATCH)
    else:
        peer = ReplayBuffer(storage=LazyTensorStorage(STEPS), sampler=sampler(), batch_size=BATCH)
    for obs, action, reward, priorities in episodes():
        arrays = {
            "obs": obs[:-1],
            "next_obs": obs[1:],
            "action": action,
            "reward": reward,
            "done": np.zeros(LENGTH, bool),
        }
        index = peer.extend(TensorDict({name: torch.tensor(x) for name, x in arrays.items()}, [LENGTH]))
        peer.update_priority(index, torch.tensor(priorities).float())
    errors = torch.tensor(ERRORS).float()
    return lambda: peer.update_priority(peer.sample(return_info=True)[1]["index"], errors)


def torchrl_ray():
    return torchrl(on_ray=True)


def start_ray():
    import ray

    ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=300_000_000)


def fetch_push():
    import gymnasium

    return gymnasium.make("gymnasium_robotics:FetchPush-v4")


def distreplay_hindsight():
    from distreplay import Episode, Hindsight, Prioritized, ReplayBuffer

    env = fetch_push()
    options = {"priority": Prioritized(ALPHA), "hindsight": Hindsight(env.unwrapped.compute_reward), "n_step": 3}
    replay = ReplayBuffer(env.observation_space, env.action_space, GOAL_STEPS + GOAL_STEPS // 50, seed=0, **options)
    for obs, action in goal_episodes(env.observation_space):
        replay.add(Episode(obs=obs, action=action, reward=-np.ones(50), terminated=False), RNG.lognormal(size=50))
    return lambda: replay.update_priorities(replay.sample(BATCH, BETA).key, ERRORS)


def sb3_hindsight():
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    env = fetch_push()
    peer = HerReplayBuffer(GOAL_STEPS, env.observation_space, env.action_space, DummyVecEnv([lambda: env]), "cpu")
    for obs, action in goal_episodes(env.observation_space):
        for t in range(50):
            now, then = ({key: value[i : i + 1] for key, value in obs.items()} for i in (t, t + 1))
            peer.add(now, then, action[t : t + 1], -np.ones(1), np.array([t == 49]), [{"TimeLimit.truncated": t == 49}])
    return lambda: peer.sample(BATCH)


if __name__ == "__main__":
    call = globals()[sys.argv[1]]()
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            call()
        print("result", (time.perf_counter() - start) / int(line), flush=True)
