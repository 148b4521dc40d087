# TD3, exploring with Gaussian noise and a ladder of random-action rates.
env: {id: Pendulum-v1}
agent: {name: td3, hidden: [64, 64], tau: 0.02}
run: {env_steps: 20_000, stop_at: -200}
replay: {capacity: 100_000, n_step: 3, gamma: 0.98}
workers: {envs: 2, piece_steps: 25}
eval: {every_steps: 500, episodes: 20, envs: 20}
