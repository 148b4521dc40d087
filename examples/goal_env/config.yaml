# distreplay train examples/goal_env/config.yaml
extends: fetch_reach_her
env:
  id: walk:Walk  # the class in walk.py, beside this file
  kwargs: {radius: 0.1}
  max_episode_steps: 20
run: {stop_at: 0.9}
replay: {gamma: 0.9, min_size: 500}
learner: {batch_size: 64}
eval: {every_steps: 500, envs: 20}
