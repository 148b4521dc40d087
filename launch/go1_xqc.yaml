# A quadruped follows its joystick, and only the critics see `privileged_state`. Needs the envpool extra.
# It is sized for two cores. Sizes for a GPU and many cores are in the comments; they have not been run.
env:
  id: envpool:Go1JoystickFlatTerrain-v1
  kwargs: {num_threads: 1}  # GPU: 0, for all cores
  action_repeat: 2  # at 25 Hz, an action matters enough for the critics to tell it from the next
  action_bounds:  # each leg's hip, thigh and calf
    - [-0.4, -0.8, -1, -0.4, -0.8, -1, -0.4, -0.8, -1, -0.4, -0.8, -1]
    - [0.4, 0.8, 1, 0.4, 0.8, 1, 0.4, 0.8, 1, 0.4, 0.8, 1]
  wrappers: [distreplay.envs.tasks.walking:EasierWalking]
  schedule:
    assist: {start: 1, end: 0, steps: 1_200_000, shape: cosine}  # GPU: 12M steps. Scores are the env's own throughout.
agent:
  name: xqc
  hidden: [128, 128]  # GPU: [512, 256, 128]
  lr: {start: 3e-3, end: 2e-4, steps: 225_000}  # GPU: 1e-3 to 1e-4
  actor_lr: {start: 1.5e-3, end: 7e-5, steps: 200_000}  # GPU: 5e-4 to 5e-5
  actor_every: 2
  tau: 0.02
  temperature: 0.003
  target_deviation: {start: 0.22, end: 0.09, steps: 100_000, shape: cosine}  # with more noise, every reward is 0
run: {env_steps: 2_000_000}  # GPU: 20M
replay: {capacity: 250_000, min_size: 5000, n_step: 2, gamma: 0.96}  # GPU: 2.5M and 50,000. Old rewards leave soon.
workers: {envs: 32, random_steps: 0}  # GPU: 512 envs
learner: {batch_size: 256, updates_per_step: 0.125}  # GPU: 4096 and 0.0125
eval: {every_steps: 200_000, episodes: 24, envs: 8, confirm_episodes: 96}  # GPU: every 2M steps
