# Needs Isaac Lab and a GPU. It has run only on the tests' stand-in, so its sizes are untuned.
env:
  id: "isaaclab:Isaac-Cartpole-v0"
  action_bounds: [-1, 1]  # the task declares none
agent: {name: xqc, hidden: [128, 128]}
run: {env_steps: 5_000_000}
replay: {capacity: 2_000_000, n_step: 3, min_size: 20_000, on_learner: true}
workers: {envs: 1024, on_learner: true}
learner: {batch_size: 2048, updates_per_step: 0.002}
eval: {every_steps: 1_000_000, episodes: 1024}
