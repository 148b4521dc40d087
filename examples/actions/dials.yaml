# A MultiDiscrete action: DQN with a branch for each dial.
env: {id: "tasks:Dials", max_episode_steps: 10}
agent: {name: dqn, lr: 1e-3, hidden: [128, 128], tau: 0.02}
run: {env_steps: 100_000, stop_at: 0.95, stop_metric: success}
replay: {capacity: 20_000, gamma: 0.5}
workers: {envs: 8}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 2500, episodes: 100, envs: 50}
