# Needs the playground extra. An episode has 1,000 of the task's steps, which each pay up to 1.
env: {id: "playground:CartpoleSwingup", kwargs: {action_repeat: 4}}
agent: {name: xqc, lr: 3e-3, hidden: [64, 64]}
run: {env_steps: 100_000, stop_at: 750}
replay: {capacity: 200_000, n_step: 3, gamma: 0.98, min_size: 2000}
workers: {envs: 16}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 4000, episodes: 16, envs: 16, confirm_episodes: 16}
