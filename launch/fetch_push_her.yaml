# A robot arm pushes a block to a point, from a sparse reward. Needs the robotics extra.
env: {id: FetchPush-v4}
agent:
  name: sac
  lr: 1e-3
  hidden: [128, 128, 128]
  critics: 1
  tau: 0.02
  normalize: true
  temperature: 0.05
  temperature_lr: 0  # a learned one falls so far that the arm keeps away from the block
run: {env_steps: 1_000_000, stop_at: 0.9, stop_metric: success}
replay:
  gamma: 0.95
  n_step: 3  # with 1, the arm had not learned to touch the block after 120,000 steps
  min_size: 40_000
  priority: {alpha: 0.8, beta: 0, beta_final: 0}  # lean on the few episodes in which the block moves
  hindsight: {strategy: future}
workers: {envs: 8}
learner: {updates_per_step: 0.25}
eval: {every_steps: 20_000, episodes: 50, envs: 10}
