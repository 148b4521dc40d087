# Swing a pendulum up from its angle alone: recurrent SAC, which must work the velocity out.
env:
  id: Pendulum-v1
  wrappers: [{name: "distreplay.envs.memory:KeepEntries", args: {entries: [0, 1]}}]
agent:
  name: recurrent_sac
  lr: 3e-3
  tau: 0.02
  temperature: 0.2
  cell_width: 32
  hidden: [64]
  sequences: {length: 8, burn_in: 4}
run: {env_steps: 50_000, stop_at: -200}
replay: {capacity: 50_000, gamma: 0.97, n_step: 3, min_size: 1000}
workers: {envs: 4}
learner: {batch_size: 32, updates_per_step: 0.35}
eval: {every_steps: 2000, episodes: 20, envs: 20}
