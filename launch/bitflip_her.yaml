# Flip 20 bits to match a goal. With `replay.hindsight=null` it never sees a reward.
env: {id: distreplay/BitFlip-v0, kwargs: {bits: 20}}
agent: {name: dqn, lr: 1e-3, hidden: [256], tau: 0.02}
run: {env_steps: 50_000, stop_at: 0.95, stop_metric: success}
replay:
  capacity: 200_000
  shards: 2
  gamma: 0.98
  priority: {}
  hindsight: {strategy: future, internal_keys: [achieved_goal]}
workers: {count: 2, envs: 8}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 2500, episodes: 100, envs: 50}
