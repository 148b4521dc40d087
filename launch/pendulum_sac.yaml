# SAC with a learned temperature.
env: {id: Pendulum-v1}
agent: {name: sac, lr: 1e-3, hidden: [64, 64], tau: 0.01}
run: {env_steps: 10_000, stop_at: -200}
replay: {capacity: 100_000, n_step: 3, gamma: 0.98, min_size: 500}
workers: {envs: 2, piece_steps: 25}
eval: {every_steps: 500, episodes: 20, envs: 20}
