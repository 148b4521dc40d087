# distreplay train examples/held_actions/config.yaml
env: {id: Acrobot-v1}
agent:
  name: holding:HoldingAgent  # the class in holding.py, beside this file
  args: {longest: 8}
  lr: 2e-3
  hidden: [64, 64]
  tau: 0.05
run: {env_steps: 100_000, stop_at: -100}
replay: {capacity: 100_000}
workers: {envs: 4, random_steps: 0}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 2000}
