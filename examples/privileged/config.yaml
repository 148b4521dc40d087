# A drone hovers by noisy sensors. Its critics also see `privileged_state`, which is found by its name.
# For the control, add replay.storage.privileged_state=drop.
env:
  id: hover:Hover
  max_episode_steps: 50
agent:
  name: sac
  hidden: [64, 64]
  lr: 1e-3
  tau: 0.02
  temperature: 0.1
run:
  env_steps: 40_000
  stop_at: -25
replay:
  capacity: 50_000
  gamma: 0.95
  min_size: 500
workers:
  envs: 4
learner:
  batch_size: 128
  updates_per_step: 0.25
eval:
  every_steps: 1000
  episodes: 20
  envs: 20
  confirm_episodes: 100
runtime:
  mode: serial
