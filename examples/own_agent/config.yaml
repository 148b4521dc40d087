# distreplay train examples/own_agent/config.yaml
extends: pendulum_sac
agent:
  name: ddpg:DDPG  # the class in ddpg.py, beside this file
  args: {noise: 0.2}
  tau: 0.02
replay: {shards: 2, priority: {}}
learner: {batch_size: 128}
run: {env_steps: 20_000}
