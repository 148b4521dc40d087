# A robot arm reaches a point, from a sparse reward: SAC with hindsight and priorities. Needs the robotics extra.
env: {id: FetchReach-v4}
agent: {name: sac, lr: 1e-3, hidden: [64, 64], tau: 0.02, normalize: true, temperature: 0.1}
run: {env_steps: 20_000, stop_at: 0.95, stop_metric: success}
replay:
  capacity: 100_000
  shards: 2
  gamma: 0.95
  priority: {}
  hindsight: {strategy: future}
workers: {count: 2}
eval: {every_steps: 1000, episodes: 40, envs: 2}
