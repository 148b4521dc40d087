# distreplay train examples/privileged/config.yaml
# A drone hovers by noisy sensors. Its critics also see `privileged_state`, which is found by its name.
# For the control without it, add replay.storage.privileged_state=drop.
env:
  id: hover:Hover  # the class in hover.py, beside this file
  max_episode_steps: 50
agent: {name: sac, lr: 1e-3, hidden: [64, 64], tau: 0.02, temperature: 0.1}
run: {env_steps: 60_000, stop_at: -20}
replay: {capacity: 100_000, n_step: 3, gamma: 0.95, min_size: 500}
workers: {envs: 4}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 500, episodes: 20, envs: 20, confirm_episodes: 100}
runtime: {mode: serial}
