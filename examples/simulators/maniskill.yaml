# Needs the maniskill extra. An episode ends when the pole falls, or after 1,000 steps that each pay up to 1.
env: {id: "maniskill:MS-CartpoleBalance-v1"}
agent: {name: sac, lr: 1e-3, hidden: [64, 64], tau: 0.02, temperature: 0.1}
run: {env_steps: 50_000, stop_at: 700}
replay: {capacity: 100_000, n_step: 3, gamma: 0.98, min_size: 500}
workers: {envs: 2}
learner: {batch_size: 128, updates_per_step: 0.5}
eval: {every_steps: 1000, episodes: 2, confirm_episodes: 5}
