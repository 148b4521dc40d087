# maze_sac, and a second batch drawn by how much better a step turned out than expected.
env: {id: distreplay/Maze-v0}
agent:
  name: sac
  lr: 1e-3
  hidden: [64, 64]
  self_imitation: {critic_weight: 2, actor_weight: 0.1}
run: {env_steps: 80_000, stop_at: 0.8, stop_metric: success}
replay: {capacity: 200_000, shards: 2, n_step: 10}
learner: {batch_size: 128, updates_per_step: 0.5}
eval: {every_steps: 2500, episodes: 10, envs: 10}
