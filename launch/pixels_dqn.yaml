# DQN with a convolutional encoder steers the dot with nine discrete moves.
env: {id: distreplay/Dot-v0, kwargs: {discrete: true}}
agent:
  name: dqn
  lr: 1e-3
  hidden: [128]
  tau: 0.02
  encoder: {channels: [16, 16], kernels: [3, 3], strides: [2, 2], latent: 50, layer_norm: true}
  augment: [{name: shift, args: {pad: 2}}]
run: {env_steps: 30_000, stop_at: 0.9, stop_metric: success}
replay: {capacity: 50_000, shards: 2, n_step: 3, gamma: 0.9, min_size: 500, priority: {}}
workers: {envs: 4}
learner: {batch_size: 64}
eval: {every_steps: 500, episodes: 50, envs: 25}
