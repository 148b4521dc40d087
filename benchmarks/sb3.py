"""Stable-Baselines3's SAC learns Pendulum through the adapter: python -m benchmarks.sb3"""

import gymnasium
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from distreplay.adapters.sb3 import ReplayBuffer

torch.set_num_threads(1)
for seed in range(3):
    buffer = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_step": 3, "gamma": 0.98, "seed": seed}}
    model = SAC("MlpPolicy", "Pendulum-v1", 1e-3, gamma=0.98, policy_kwargs={"net_arch": [64, 64]}, seed=seed, **buffer)
    judge, score = Monitor(gymnasium.make("Pendulum-v1")), -1e9
    while score < -200 and model.num_timesteps < 20_000:
        model.learn(1000, reset_num_timesteps=False)
        judge.reset(seed=0)
        score = evaluate_policy(model, judge, 20)[0]
    print(f"Seed {seed}: {score:.0f} after {model.num_timesteps:,} steps.", flush=True)
