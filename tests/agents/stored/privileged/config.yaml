env:
  id: tests.support.envs.shaped:Shaped
  spaces: null
  vector: false
  kwargs:
    obs: privileged
  wrappers: []
  reward: null
  max_episode_steps: 5
  success: last
  pixels: false
  resize: null
  grayscale: false
  action_repeat: 1
  frame_stack: 1
  atari: false
  action_mask: null
agent:
  name: sac
  lr: 0.0003
  weight_decay: 0.0
  adam_eps: 1.0e-08
  torso: mlp
  activation: relu
  hidden: [4]
  tau: 0.005
  target_every: 1
  grad_clip: null
  normalize: true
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
  actor_every: 1
  temperature: 1.0
  temperature_lr: null
  target_entropy: null
  choice_entropy: 0.3
  self_imitation: null
  prior: null
run:
  dir: runs/privileged
  code: null
  seed: 0
  env_steps: 20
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
  n_step: 1
  gamma: 0.99
  min_size: 10
  priority: null
  hindsight: null
  reward_clip: null
  storage: {}
  compress: auto
  disk: null
  info: []
  journal: true
  max_staleness: 256
demos: null
reward: null
workers:
  count: 1
  envs: 1
  threads: 1
  random_steps: 10
  epsilon: 0.0
  epsilon_start: 1.0
  epsilon_final: 0.05
  epsilon_steps: 4
  first_priorities: true
  piece_steps: 200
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
  updates_per_step: 1.0
  slack: null
  publish_every: 25
eval:
  every_steps: 5000
  episodes: 1
  workers: 1
  envs: 5
  max_steps: 30000
  video: null
  video_every: 5
checkpoint:
  every_seconds: 300.0
  keep: 1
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
