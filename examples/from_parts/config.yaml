# distreplay train examples/from_parts/config.yaml
extends: cartpole_dqn
agent:
  name: c51:C51  # the class in c51.py, beside this file
  args: {low: 0, high: 100}
  torso: layer_norm
  lr: {start: 1e-3, end: 1e-4, shape: cosine}
workers: {epsilon: 0.4}
