# Beyond The Rainbow at the paper's size. Meant for a GPU; the replay takes 7.5 GB when full. Needs the atari extra.
env: {id: ALE/Pong-v5, atari: true, frame_stack: 4}
agent: {name: btr}
run: {env_steps: 50_000_000}
replay:
  capacity: 1_048_576
  n_step: 3
  gamma: 0.997
  min_size: 200_000
  priority: {alpha: 0.2, eps: 1e-6, beta: 0, beta_final: 0}
  reward_clip: {low: -1, high: 1}
workers:
  count: 2
  envs: 32
  random_steps: 0
  first_priorities: false
  epsilon: {start: 1, end: 0.01, steps: 10_000_000, shape: exponential}
learner: {batch_size: 256, updates_per_step: 0.015625}  # one for each step of the 64 envs
eval: {every_steps: 250_000, max_steps: 27_000}
checkpoint: {every_seconds: 600}
