env:
  id: distreplay/Dot-v0
  spaces: null
  vector: false
  kwargs:
    discrete: true
    size: 32
  wrappers: []
  reward: null
  max_episode_steps: 6
  success: last
  pixels: false
  resize: null
  grayscale: false
  action_repeat: 1
  frame_stack: 2
  atari: false
  action_mask: null
agent:
  name: dqn
  lr: 0.0001
  weight_decay: 0.0
  adam_eps: 1.0e-08
  torso: mlp
  activation: relu
  hidden: [16]
  tau: 0.02
  target_every: 1
  grad_clip: null
  normalize: false
  images: null
  image_layout: auto
  encoder:
    name: null
    args: {}
    kind: plain
    channels: [2]
    kernels: [3]
    strides: [3]
    latent: 3
    layer_norm: true
  augment:
  - name: shift
    args:
      pad: 2
    keys: null
    shared: null
  double: true
  dueling: true
  huber: true
run:
  dir: /tmp/samples/live
  code: null
  include: []
  seed: 5
  env_steps: 90
  stop_at: null
  stop_metric: success
  max_seconds: null
  max_restarts: 5
  log_seconds: 2.0
  init_from: null
  init_except: []
  track: []
  loggers: []
replay:
  capacity: 200
  shards: 2
  n_step: 3
  gamma: 0.9
  min_size: 10
  priority:
    alpha: 0.6
    eps: 1.0e-05
    normalize: batch
    beta: 0.4
    beta_final: 1.0
    beta_steps: 90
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
  epsilon: 0.4
  epsilon_start: 1.0
  epsilon_final: 0.05
  epsilon_steps: 18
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
  updates_per_step: 0.5
  slack: 3
  publish_every: 1
eval:
  every_steps: 18
  episodes: 1
  workers: 1
  envs: 25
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
