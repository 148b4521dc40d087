env:
  id: Pendulum-v1
  spaces: null
  vector: false
  kwargs: {}
  wrappers: []
  reward: null
  max_episode_steps: 6
  success: last
  pixels: false
  resize: null
  grayscale: false
  action_repeat: 1
  frame_stack: 1
  atari: false
  action_mask: null
agent:
  name: td3
  lr: 0.01
  weight_decay: 0.0
  adam_eps: 1.0e-08
  torso: mlp
  activation: relu
  hidden: [4]
  tau: 0.02
  target_every: 2
  grad_clip: null
  normalize: false
  images: null
  image_layout: auto
  encoder:
    name: null
    args: {}
    kind: plain
    channels: [32, 32, 32, 32]
    kernels: [3, 3, 3, 3]
    strides: [2, 1, 1, 1]
    latent: 50
    layer_norm: true
  augment: []
  critics: 2
  actor_hidden: null
  actor_lr: null
  actor_every: 2
  explore_noise: 0.1
  target_noise: 0.2
  target_noise_clip: 0.5
  behaviour_cloning: null
run:
  dir: /tmp/samples/runs/td3-demos
  code: null
  include: []
  seed: 0
  env_steps: 30
  stop_at: null
  stop_metric: return
  max_seconds: null
  max_restarts: 5
  log_seconds: 2.0
  init_from: null
  init_except: []
  track: []
  loggers: []
replay:
  capacity: 200
  shards: 1
  n_step: 3
  gamma: 0.98
  min_size: 10
  priority:
    alpha: 0.6
    eps: 1.0e-05
    normalize: batch
    beta: 0.4
    beta_final: 1.0
    beta_steps: 30
  hindsight: null
  reward_clip: null
  storage:
    obs: float16
  compress: auto
  disk: null
  info: []
  journal: true
  max_staleness: 256
demos:
  path: /tmp/samples/datasets/swings-v0
  share: 0.5
reward: null
workers:
  count: 1
  envs: 1
  threads: 1
  random_steps: 10
  epsilon: 0.4
  epsilon_start: 1.0
  epsilon_final: 0.05
  epsilon_steps: 6
  first_priorities: true
  piece_steps: 25
  hang_seconds: 120.0
ingest: null
learner:
  count: 1
  device: auto
  threads: null
  precision: auto
  compile: auto
  cuda_graph: true
  batch_size: 4
  updates_per_step: 0.5
  slack: null
  publish_every: 1
eval:
  every_steps: 18
  episodes: 1
  workers: 1
  envs: 20
  max_steps: 30000
  video: false
  video_every: 5
checkpoint:
  every_seconds: 300.0
  keep: 3
runtime:
  mode: serial
  address: null
  wait_for_nodes: false
  node_seconds: 10.0
  resources:
    learner:
      cpus: null
      gpus: null
      memory: null
      custom: {}
      labels: null
    shard:
      cpus: null
      gpus: null
      memory: null
      custom: {}
      labels: null
    worker:
      cpus: null
      gpus: null
      memory: null
      custom: {}
      labels: null
    evaluator:
      cpus: null
      gpus: null
      memory: null
      custom: {}
      labels: null
    labeller:
      cpus: null
      gpus: null
      memory: null
      custom: {}
      labels: null
