# The dot task from videos alone: the agent never sees the env's reward. `make data` films the videos and fits this.
env: {id: distreplay/Dot-v0}
reward: {path: data/dot-reward.safetensors}
agent:
  name: drq
  hidden: [128, 128]
  encoder: {channels: [16, 16], kernels: [3, 3], strides: [2, 2]}
  augment: [{name: shift, args: {pad: 2}}]
run: {env_steps: 15_000, stop_at: 0.8, stop_metric: success}
replay: {capacity: 50_000, shards: 2, n_step: 3, gamma: 0.9, min_size: 500}
workers: {envs: 4}
learner: {batch_size: 64}
eval: {every_steps: 500, episodes: 50, envs: 25}
