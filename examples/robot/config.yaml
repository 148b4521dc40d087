# SAC for a pendulum that lives in another process: robot.py. Needs the ingest extra.
env:
  spaces:
    obs: {low: [-1, -1, -8], high: [1, 1, 8]}
    action: {shape: [1], low: -2, high: 2}
agent: {name: sac, lr: 1e-3, hidden: [128, 128]}
run: {env_steps: 30_000, stop_at: -200}
replay: {capacity: 100_000, gamma: 0.98}
workers: {count: 0}
ingest: {port: 7100}
eval: {every_steps: 1000}
