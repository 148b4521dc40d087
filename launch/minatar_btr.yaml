# Beyond The Rainbow, sized for two CPU cores. Change env.id for any other MinAtar game. Needs `pip install minatar`.
env: {id: MinAtar/Breakout-v1}
agent: {name: btr, lr: 5e-4, adam_eps: 1e-4, hidden: [64], target_every: 250}
run: {env_steps: 1_000_000}
replay: {capacity: 200_000, n_step: 3, min_size: 5000, priority: {alpha: 0.2, eps: 1e-6, beta: 0, beta_final: 0}}
workers: {envs: 16, first_priorities: false, epsilon: {start: 1, end: 0.01, steps: 50_000, shape: exponential}}
learner: {batch_size: 64, updates_per_step: 0.125}
eval: {every_steps: 25_000, episodes: 20, envs: 20, max_steps: 2500}
