# maze_sac, exploring with an action prior fitted to other routes. `make data` fits it.
env: {id: distreplay/Maze-v0}
agent:
  name: sac
  lr: 1e-3
  hidden: [64, 64]
  temperature: 0.1  # plain SAC needs 1 to find the goal at all; here exploration is not up to the policy
  prior: {path: data/maze-prior.safetensors}
run: {env_steps: 80_000, stop_at: 0.8, stop_metric: success}
replay: {capacity: 200_000, shards: 2, n_step: 10}
learner: {batch_size: 128, updates_per_step: 0.5}
eval: {every_steps: 2500, episodes: 10, envs: 10}
