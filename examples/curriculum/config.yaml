# distreplay train examples/curriculum/config.yaml
# The control, with no curriculum: add env.schedule=null
env:
  id: dock:Dock  # the class in dock.py, beside this file
  max_episode_steps: 40
  schedule:
    distance: {start: [0.07, 0.15], end: [0.9, 1.0], steps: 15_000}
agent: {name: sac, lr: 1e-3, hidden: [64, 64], tau: 0.02}
run: {env_steps: 20_000, stop_metric: success}
replay: {gamma: 0.95, n_step: 3, min_size: 500}
workers: {envs: 4}
learner: {batch_size: 128, updates_per_step: 0.5}
eval: {every_steps: 2500, episodes: 20, envs: 20}
