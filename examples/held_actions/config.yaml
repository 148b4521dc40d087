# distreplay train examples/held_actions/config.yaml
env: {id: MountainCar-v0}
agent:
  name: holding:HoldingAgent  # the class in holding.py, beside this file
  args: {longest: 24}
  lr: 2e-3
  hidden: [64, 64]
  tau: 0.05
  normalize: true
run: {env_steps: 100_000, stop_at: -130}
replay: {capacity: 100_000}
workers: {envs: 4, random_steps: 0}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 4000}
