# Three agents cover three landmarks, with one shared policy. Random actions score about -79. Needs `pip install mpe2`.
env: {id: "mpe2.simple_spread_v4:parallel_env"}
agent: {name: dqn, lr: 5e-4, hidden: [128, 128], tau: 0.01}
run: {env_steps: 100_000}
replay: {capacity: 100_000, gamma: 0.9, n_step: 3, min_size: 5000}
workers: {envs: 4}  # games, of three agents each
learner: {batch_size: 128, updates_per_step: 0.125}
eval: {every_steps: 20_000, episodes: 50, envs: 10}
