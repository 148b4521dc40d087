# Taxi gives its legal moves in info["action_mask"], where the run finds them. The best policy scores about 7.9.
env: {id: Taxi-v4}
agent: {name: dqn, lr: 1e-3, hidden: [64], tau: 0.02}
run: {env_steps: 100_000, stop_at: 7}
replay: {capacity: 100_000, gamma: 0.95, priority: {}}
workers: {envs: 8, epsilon: 0.8}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 5000, episodes: 100, envs: 50}
