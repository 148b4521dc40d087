# Repeat a cue that was shown 30 steps before: R2D2. Without memory, no agent beats the 25% of chance.
env: {id: distreplay/Cue-v0}
agent:
  name: r2d2
  cell_width: 64
  hidden: [64]
  sequences: {length: 32, burn_in: 0}  # a whole episode, so that gradients reach the cue
run: {env_steps: 100_000, stop_at: 0.95, stop_metric: success}
replay: {capacity: 100_000, n_step: 5, min_size: 2000, priority: {alpha: 0.9, beta: 0.6, beta_final: 0.6}}
workers: {envs: 16}
learner: {batch_size: 32, updates_per_step: 0.05}
eval: {every_steps: 2500, episodes: 100, envs: 50}
