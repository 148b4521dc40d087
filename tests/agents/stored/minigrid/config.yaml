env:
  id: tests.agents.grid_envs:Lamp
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
agent:
  name: dqn
  lr: 0.0003
  hidden: []
  tau: 0.005
  target_every: 1
  grad_clip: null
  normalize: false
  images: null
  image_layout: auto
  encoder:
    name: null
    args: {}
    channels: [32, 64, 64]
    kernels: [8, 4, 3]
    strides: [4, 2, 1]
    latent: 512
    layer_norm: false
  augment: []
  double: true
  dueling: false
  huber: true
run:
  dir: /tmp/samples/grids/minigrid
  code: null
  seed: 0
  env_steps: 5
  stop_at: null
  stop_metric: return
  max_seconds: null
  max_restarts: 5
  log_seconds: 2.0
replay:
  capacity: 30
  shards: 1
  n_step: 1
  gamma: 0.99
  min_size: 2
  priority: null
  hindsight: null
  reward_clip: null
  storage: {}
  info: []
  max_staleness: 256
demos: null
reward: null
workers:
  count: 1
  envs: 1
  threads: 1
  random_steps: 2
  epsilon: 0.4
  epsilon_start: 1.0
  epsilon_final: 0.05
  epsilon_steps: 1
  first_priorities: true
  piece_steps: 200
  hang_seconds: 120.0
learner:
  count: 1
  device: auto
  threads: null
  precision: auto
  cuda_graph: true
  batch_size: 2
  updates_per_step: 1.0
  slack: null
  publish_every: 25
eval:
  every_steps: 5000
  episodes: 1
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
