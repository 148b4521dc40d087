# Memory and hindsight together: the agent sees its goal, but never its place.
extends: memory_r2d2
env: {id: distreplay/BlindWalk-v0}
agent: {lr: 2e-3, sequences: {length: 15}}
run: {env_steps: 200_000, stop_at: 0.9}
replay:
  gamma: 0.9
  n_step: 1
  hindsight: {strategy: future, internal_keys: [achieved_goal]}
learner: {updates_per_step: 0.1}
eval: {every_steps: 5000}
