# Beyond The Rainbow, sized for two CPU cores. Change env.id for any other MinAtar game. Needs `pip install minatar`.
env: {id: MinAtar/Breakout-v1}
agent:
  name: btr
  lr: 1e-3
  adam_eps: 1e-4
  hidden: [64]
  target_every: 250
  encoder: {kind: pooled, channels: [24, 24, 24]}  # a flattened map learns each cell apart, which takes far more steps
  munchausen: 0  # its bonus holds a policy to its first choices where rewards are rare, as in Asterix
  softmax_temperature: 0.001
run: {env_steps: 1_000_000}
replay: {capacity: 200_000, n_step: 3, min_size: 5000, priority: {alpha: 0.4, eps: 1e-6, beta: 0, beta_final: 0}}
workers: {envs: 16, first_priorities: false, epsilon: {start: 1, end: 0.01, steps: 15_000, shape: exponential}}
learner: {batch_size: 64, updates_per_step: 0.125}
eval: {every_steps: 25_000, episodes: 20, envs: 20, max_steps: 2500}
