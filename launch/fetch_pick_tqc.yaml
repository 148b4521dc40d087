# A robot arm lifts a block to a point: TQC with hindsight, sized for two CPU cores. Needs the robotics extra.
env: {id: FetchPickAndPlace-v4}
agent:
  name: tqc
  lr: 1e-3
  hidden: [128, 128, 128]
  quantiles: 16
  drop: 1
  actor_every: 2
  tau: 0.02
  normalize: true
  temperature: 0.05
  temperature_lr: 5e-5  # slow, so that the arm finds the block first; held at 0.05, it did not learn to grasp
run: {env_steps: 3_000_000, stop_at: 0.8, stop_metric: success}
replay:
  gamma: 0.95
  n_step: 2
  min_size: 40_000
  priority: {alpha: 0.5, beta: 0, beta_final: 0}  # lean on the few episodes in which the block moves
  hindsight: {strategy: future}
workers: {envs: 8}
learner: {updates_per_step: 0.75}
eval: {every_steps: 20_000, episodes: 50, envs: 10}
