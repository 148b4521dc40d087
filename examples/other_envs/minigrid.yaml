# Needs `pip install minigrid`. The mission is text, which the agent does without.
env: {id: "minigrid:MiniGrid-Empty-Random-6x6-v0"}
agent: {name: dqn, lr: 5e-4, hidden: [128], tau: 0.02, grad_clip: 10}
run: {env_steps: 100_000, stop_at: 0.9}
replay:
  capacity: 100_000
  n_step: 3
  gamma: 0.95
  priority: {}
  storage: {mission: drop}
workers: {envs: 4}
learner: {batch_size: 64, updates_per_step: 0.5}
eval: {every_steps: 2500, episodes: 20}
