# Needs the playground extra. An episode has 1,000 of the task's steps, which each pay up to 1.
env: {id: "playground:CartpoleBalance", kwargs: {action_repeat: 4}}
agent: {name: sac, lr: 1e-3, hidden: [64, 64], tau: 0.02, temperature: 0.1}
run: {env_steps: 100_000, stop_at: 900}
replay: {capacity: 200_000, n_step: 3, gamma: 0.97, min_size: 1000}
workers: {envs: 16}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 2000, episodes: 16, envs: 16, confirm_episodes: 16}
