env:
  id: tests.agents.grid_envs:Lamp
  spaces: null
  vector: false
  kwargs:
    kind: minigrid
  wrappers: []
  reward: null
  max_episode_steps: null
  success: last
  pixels: false
  resize: null
  grayscale: false
  action_repeat: 1
  frame_stack: 1
  atari: false
  action_mask: null
agent:
  name: examples.from_parts.c51:C51
  lr: 0.001
  weight_decay: 0.0
  adam_eps: 1.0e-08
  torso: mlp
  activation: relu
  hidden: []
  tau: 0.02
  target_every: 1
  grad_clip: 10.0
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
  args:
    atoms: 2
  sequences: null
run:
  dir: /tmp/samples/grids/own-agent
  code: null
  seed: 0
  env_steps: 5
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
  capacity: 30
  shards: 1
  n_step: 3
  gamma: 0.99
  min_size: 2
  priority:
    alpha: 0.6
    eps: 1.0e-05
    normalize: batch
    beta: 0.4
    beta_final: 1.0
    beta_steps: 5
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
  envs: 4
  threads: 1
  random_steps: 2
  epsilon: 0.4
  epsilon_start: 1.0
  epsilon_final: 0.05
  epsilon_steps: 1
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
  batch_size: 2
  updates_per_step: 1.0
  slack: null
  publish_every: 25
eval:
  every_steps: 1000
  episodes: 1
  workers: 1
  envs: 5
  max_steps: 30000
  video: null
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
