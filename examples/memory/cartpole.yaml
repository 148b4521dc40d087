# CartPole without its two velocities.
extends: memory_r2d2
env:
  id: CartPole-v1
  wrappers: [{name: "distreplay.envs.memory:KeepEntries", args: {entries: [0, 2]}}]
agent: {normalize: true, cell_width: 32, sequences: {length: 8, burn_in: 4}}
run: {env_steps: 50_000, stop_at: 475, stop_metric: return}
workers: {envs: 4}
learner: {updates_per_step: 0.25}
eval: {every_steps: 2000, episodes: 10, envs: 10}
