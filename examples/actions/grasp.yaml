# A Dict action with a Box and a Discrete, as of an arm with a gripper.
env: {id: "tasks:Grasp", max_episode_steps: 20}
agent: {name: sac, lr: 1e-3, hidden: [64, 64], tau: 0.02, temperature: 0.1}
run: {env_steps: 30_000, stop_at: 0.95, stop_metric: success}
replay: {capacity: 50_000, gamma: 0.9}
workers: {envs: 4}
learner: {batch_size: 128, updates_per_step: 0.5}
eval: {every_steps: 1000, episodes: 100, envs: 50}
