"""`python trainers.py CONTENDER ARGUMENT...` makes one whole run, and prints its figure."""

import sys
import tempfile
import time

import numpy as np

WARM_UP, TIMED, STARTS = 200, 1500, 1000  # updates, updates, and random steps


def distreplay_sac(threads, precision="auto", unlimited=""):
    """Updates a second; or with the rate limit off, the learner's share of time spent waiting for batches."""
    import distreplay

    marks = []

    def note(event):
        if event["event"] == "metrics" and event["updates"] >= WARM_UP:
            marks.append((time.perf_counter(), event["updates"], event["wait/learner_for_replay"]))
            return marks[-1][1] - marks[0][1] >= TIMED

    options = [f"learner.threads={threads}", f"learner.precision={precision}", f"replay.min_size={STARTS}"]
    options += ["learner.device=cpu", "eval.every_steps=1e9", "run.env_steps=1e8", "run.log_seconds=1"]
    if unlimited:
        options += ["learner.updates_per_step=null", "replay.priority={}", "replay.shards=2"]
    with tempfile.TemporaryDirectory() as folder:
        distreplay.train("halfcheetah_sac", *options, f"run.dir={folder}", callbacks=[note])
    times, updates, waits = np.array(marks[:-1]).T  # the last comes after the final save
    return np.average(waits[1:], weights=np.diff(times)) if unlimited else np.ptp(updates) / np.ptp(times)


def sb3_sac(threads):
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(int(threads))
    model = SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=STARTS, device="cpu").learn(STARTS + WARM_UP)
    start = time.perf_counter()
    model.learn(TIMED, reset_num_timesteps=False)
    return TIMED / (time.perf_counter() - start)


def rllib_sac(threads):
    import torch
    from buffers import start_ray
    from ray.rllib.algorithms.sac import SACConfig

    start_ray()
    config = SACConfig().environment("HalfCheetah-v5").env_runners(num_env_runners=0, rollout_fragment_length=1)
    config.training(train_batch_size_per_learner=256, num_steps_sampled_before_learning_starts=STARTS)
    config.reporting(min_time_s_per_iteration=2, min_sample_timesteps_per_iteration=1)
    algorithm, calls = config.rl_module(model_config={"fcnet_hiddens": [256, 256]}).build_algo(), []
    torch.set_num_threads(int(threads))
    update = algorithm.learner_group.update
    algorithm.learner_group.update = lambda *args, **kwargs: (
        calls.append(time.perf_counter()),
        update(*args, **kwargs),
    )[1]
    while len(calls) < 120:
        algorithm.train()
    return (len(calls) - 21) / (calls[-1] - calls[20])


def sb3_reach(seed):
    """RL Zoo's settings for FetchReach, scored as `fetch_reach_her` is. Returns the steps that it took."""
    import gymnasium
    import torch
    from stable_baselines3 import SAC, HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    env, judge = (gymnasium.make("gymnasium_robotics:FetchReach-v4") for _ in range(2))
    env = VecNormalize(DummyVecEnv([lambda env=env: env]), gamma=0.95)
    options = {"learning_rate": 1e-3, "gamma": 0.95, "learning_starts": 1000, "policy_kwargs": {"net_arch": [64, 64]}}
    model = SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, seed=int(seed), device="cpu", **options)

    def succeeds(episode):
        obs, _ = judge.reset(seed=episode)
        for _ in range(50):
            obs, *_, info = judge.step(model.predict(env.normalize_obs(obs), deterministic=True)[0])
        return info["is_success"]

    while model.num_timesteps < 50_000:
        model.learn(1000, reset_num_timesteps=False)
        if np.mean([succeeds(episode) for episode in range(40)]) >= 0.95:
            return model.num_timesteps
    return np.inf


if __name__ == "__main__":
    print("result", globals()[sys.argv[1]](*sys.argv[2:]), flush=True)
