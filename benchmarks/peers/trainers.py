"""`python trainers.py CONTENDER ARGUMENT...` trains, and prints a figure for each line that it reads.

Each contender is a generator of its figures. Every SAC has batches of 256, two critics, two hidden layers, and makes
one update of the critics, the actor, the temperature and the targets for each env step.
"""

import os
import sys
import tempfile
import time
from functools import partial

import numpy as np

STARTS, WARM_UP = 1000, 200  # random steps, and updates that are not timed
SECONDS = 20  # of timed training for each figure
CHEETAH = "halfcheetah_sac", f"replay.min_size={STARTS}", "learner.compile=true"


def rates(train, updates):
    """Updates a second, again and again, where `train()` makes `updates` of them. The warm-up holds any compiling."""
    for _ in range((STARTS + WARM_UP) // updates):
        train()
    while True:
        start, made = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < SECONDS:
            train()
            made += updates
        yield made / seconds


def distreplay_marks(preset, *options):
    """The time, the updates and the learner's wait at each report of a whole run on Ray, after its warm-up."""
    import distreplay

    marks = []

    def enough():
        return bool(marks) and marks[-1][0] - marks[0][0] >= SECONDS

    def note(event):
        if event["event"] == "metrics" and event["updates"] >= WARM_UP and not enough():
            marks.append((time.perf_counter(), event["updates"], event["wait/learner_for_replay"]))
        return enough()

    options += ("learner.device=cpu", "eval.every_steps=1e9", "run.env_steps=1e8", "run.log_seconds=1")
    with tempfile.TemporaryDirectory() as folder:
        distreplay.train(preset, *options, f"run.dir={folder}", callbacks=[note])
    return np.array(marks).T


def distreplay_sac(width, precision="auto"):
    times, updates, _ = distreplay_marks(*CHEETAH, f"agent.hidden=[{width}, {width}]", f"learner.precision={precision}")
    yield np.ptp(updates) / np.ptp(times)


def distreplay_r2d2(compiled):
    times, updates, _ = distreplay_marks("memory_r2d2", f"learner.compile={compiled}")
    yield np.ptp(updates) / np.ptp(times)


def distreplay_waiting():
    """The percentage of its time that the learner waits for batches, with the rate limit off."""
    times, _, waits = distreplay_marks(
        *CHEETAH, "learner.updates_per_step=null", "replay.priority={}", "replay.shards=2"
    )
    yield 100 * np.average(waits[1:], weights=np.diff(times))


def sbx_sac(width, steps_a_call):
    """JAX uses every core by itself."""
    from sbx import SAC

    options = {"train_freq": int(steps_a_call), "gradient_steps": int(steps_a_call), "learning_starts": STARTS}
    model = SAC("MlpPolicy", "HalfCheetah-v5", policy_kwargs={"net_arch": [int(width)] * 2}, **options)
    yield from rates(lambda: model.learn(200, reset_num_timesteps=False), 200)


def rltools_sac(width, threads):
    """Its default of three layers counts the output layer."""
    os.environ |= {"MKL_NUM_THREADS": threads, "RL_TOOLS_FORCE_MKL": "1"}
    import gymnasium
    from rltools import SAC

    sizes = {f"{net}_HIDDEN_DIM": int(width) for net in ("ACTOR", "CRITIC")}
    sizes |= {"ACTOR_BATCH_SIZE": 256, "CRITIC_BATCH_SIZE": 256, "N_WARMUP_STEPS": STARTS, "STEP_LIMIT": 1_000_000}
    module = SAC(
        lambda: gymnasium.make("HalfCheetah-v5"), enable_evaluation=False, interface_name=f"cheetah_{width}", **sizes
    )
    yield from rates(module.State(0).step, 1)


def sb3_sac(threads):
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(int(threads))
    model = SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=STARTS, device="cpu")
    yield from rates(lambda: model.learn(100, reset_num_timesteps=False), 100)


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
    yield (len(calls) - 21) / (calls[-1] - calls[20])


def reach(algorithm, seed, **options):
    """The steps to 95% on FetchReach with RL Zoo's settings, scored as `fetch_reach_her` is."""
    import gymnasium
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    make = partial(gymnasium.make, "gymnasium_robotics:FetchReach-v4")
    env, judges = VecNormalize(DummyVecEnv([make]), gamma=0.95), DummyVecEnv([make] * 2)
    options |= {"learning_rate": 1e-3, "gamma": 0.95, "learning_starts": 1000, "policy_kwargs": {"net_arch": [64, 64]}}
    model = algorithm("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, seed=int(seed), **options)

    def successes(episode):
        judges.seed(episode)
        obs = judges.reset()
        for _ in range(50):
            obs, *_, infos = judges.step(model.predict(env.normalize_obs(obs), deterministic=True)[0])
        return [info["is_success"] for info in infos]

    while model.num_timesteps < 50_000:
        model.learn(1000, reset_num_timesteps=False)
        if np.mean([successes(episode) for episode in range(0, 40, 2)]) >= 0.95:
            return model.num_timesteps
    return np.inf


def cached_sbx():
    """SBX's SAC. What JAX compiles is kept on disk, so that a second start compiles nothing."""
    import jax
    from sbx import SAC

    jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["XDG_CACHE_HOME"], "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return SAC


def sbx_reach(seed, steps_a_call=40):
    yield reach(cached_sbx(), seed, train_freq=int(steps_a_call), gradient_steps=int(steps_a_call))


def sbx_cheetah(seed, every, episodes, most):
    """The steps to a return of 5,000 on HalfCheetah, with the settings of `halfcheetah_sac`."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    options = {"learning_rate": 1e-3, "learning_starts": 5000, "train_freq": 20, "gradient_steps": 20}
    model = cached_sbx()("MlpPolicy", "HalfCheetah-v5", seed=int(seed), **options)
    judges = make_vec_env("HalfCheetah-v5", int(episodes), seed=1000 + int(seed))
    while model.num_timesteps < int(most):
        model.learn(int(every), reset_num_timesteps=False)
        if evaluate_policy(model, judges, int(episodes))[0] >= 5000:
            yield model.num_timesteps
    yield np.inf


def sb3_reach(seed):
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
    yield reach(SAC, seed, device="cpu")


if __name__ == "__main__":
    figures = globals()[sys.argv[1]](*sys.argv[2:])
    for _ in sys.stdin:
        print("result", next(figures), flush=True)
