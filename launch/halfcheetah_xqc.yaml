# XQC, sized for two CPU cores. Change env.id for any other MuJoCo task. Needs the mujoco extra.
env: {id: HalfCheetah-v5}
agent:
  name: xqc
  lr: {start: 5e-3, end: 1e-3, steps: 76_000}  # the weights keep their length, so they bear a high rate
  hidden: [128, 128]
run: {env_steps: 100_000, stop_at: 5000}
replay: {min_size: 2000, n_step: 2}  # Hopper learns far sooner with more than 1, and HalfCheetah a little later
learner: {batch_size: 128, updates_per_step: 2, slack: 400}  # the learner goes on while the worker collects
eval: {every_steps: 2500, episodes: 5}
