# Needs `pip install minatar`. The grid of booleans gets a small convolution.
env: {id: MinAtar/Breakout-v1}
agent: {name: dqn, lr: 5e-4, hidden: [128], tau: 0.01, grad_clip: 10}
run: {env_steps: 300_000}
replay: {capacity: 100_000, n_step: 3, priority: {}}
workers: {envs: 8}
learner: {batch_size: 64, updates_per_step: 0.25}
eval: {every_steps: 10_000, max_steps: 2000}
