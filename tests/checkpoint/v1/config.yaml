env:
  id: distreplay/DotGoal-v0
  kwargs:
    size: 8
  max_episode_steps: 5
  success: last
  pixels: false
  resize: null
  grayscale: false
  action_repeat: 1
  frame_stack: 2
  atari: false
agent:
  name: sunrise
  lr: 0.0003
  hidden: [4]
  tau: 0.005
  target_every: 1
  grad_clip: null
  normalize: true
  images: null
  image_layout: auto
  encoder:
    channels: [2]
    kernels: [3]
    strides: [3]
    latent: 2
    layer_norm: true
  augment: []
  critics: 2
  actor_lr: null
  actor_every: 1
  temperature: 1.0
  temperature_lr: null
  target_entropy: null
  members: 2
  mask_rate: 0.5
  backup_temperature: 20.0
  ucb: 1.0
run:
  dir: v1
  seed: 0
  env_steps: 30
  stop_at: null
  stop_metric: return
  max_seconds: null
  max_restarts: 5
  log_seconds: 2.0
replay:
  capacity: 26
  shards: 2
  n_step: 3
  gamma: 0.99
  min_size: 10
  priority:
    alpha: 0.6
    eps: 1.0e-05
    normalize: batch
    beta: 0.4
    beta_final: 1.0
    beta_steps: 30
  hindsight:
    strategy: future
    fraction: 0.8
    mix: null
    achieved_key: achieved_goal
    desired_key: desired_goal
    further_keys:
      desired_image: observation
    internal_keys: []
    recompute: false
  reward_clip: null
  storage:
    achieved_goal: float16
  info: [is_success]
  max_staleness: 256
demos:
  path: demos
  share: 0.5
reward: null
workers:
  count: 1
  envs: 1
  threads: 1
  random_steps: 10
  epsilon: 0.0
  epsilon_start: 1.0
  epsilon_final: 0.05
  epsilon_steps: 6
  first_priorities: true
  piece_steps: 200
  hang_seconds: 120.0
learner:
  device: auto
  threads: null
  batch_size: 4
  updates_per_step: 1.0
  slack: 100
  publish_every: 25
eval:
  every_steps: 5000
  episodes: 2
  envs: 5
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
