"""The replay alone, in a training loop of your own: DQN on CartPole with priorities and 3-step returns.

python examples/replay_alone.py
"""

import copy

import gymnasium
import numpy as np
import torch
from torch import nn

from distreplay import Prioritized, ReplayBuffer, to_torch

torch.manual_seed(0)
torch.set_num_threads(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
replay = ReplayBuffer(env.observation_space, env.action_space, 50_000, priority=Prioritized(), n_step=3, seed=0)
writer = replay.writer(env)
network = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 2e-3)


def learn():
    batch = to_torch(replay.sample(64, beta=0.5), device)
    with torch.no_grad():
        goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
    error = network(batch.obs).gather(1, batch.action[:, None]).squeeze(1) - goal
    optimizer.zero_grad()
    (batch.weight * error**2).mean().backward()
    optimizer.step()
    replay.update_priorities(batch.key, error.abs())


steps, returns = 0, []
while steps < 50_000 and np.mean(returns[-5:] or [0]) < 150:
    obs, done = env.reset(seed=len(returns))[0], False
    writer.reset(obs)
    returns.append(0)
    while not done:
        explore = rng.random() < max(1 - steps / 2000, 0.05)
        action = int(rng.integers(2) if explore else network(torch.tensor(obs, device=device)).argmax())
        obs, reward, terminated, truncated, info = env.step(action)
        writer.step(action, obs, reward, terminated, truncated, info)
        steps, done = steps + 1, terminated or truncated
        returns[-1] += reward
        if steps > 500:
            learn()
        if steps % 100 == 0:
            target.load_state_dict(network.state_dict())
print(f"The last five episodes had a mean return of {np.mean(returns[-5:]):.0f}, after {steps:,} steps.")
