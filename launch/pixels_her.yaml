# The goal is an image, and the reward is sparse. Positions are stored for the reward function, but hidden.
env: {id: distreplay/DotGoal-v0}
agent:
  name: drq
  hidden: [128, 128]
  encoder: {channels: [16, 16], kernels: [3, 3], strides: [2, 2]}
  augment: [{name: shift, args: {pad: 2}}]
run: {env_steps: 40_000, stop_at: 0.9, stop_metric: success}
replay:
  capacity: 50_000
  shards: 2
  n_step: 3
  gamma: 0.9
  min_size: 500
  hindsight:
    further_keys: {desired_image: observation}
    internal_keys: [achieved_goal, desired_goal]
workers: {envs: 4}
learner: {batch_size: 64}
eval: {every_steps: 500, episodes: 50, envs: 25}
