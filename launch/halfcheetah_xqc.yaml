# XQC, sized for two CPU cores. Change env.id for any other MuJoCo task. Needs the mujoco extra.
env: {id: HalfCheetah-v5}
agent: {name: xqc, lr: 1e-3, hidden: [128, 128]}
run: {env_steps: 100_000, stop_at: 5000}
replay: {min_size: 3000}
learner: {batch_size: 128, slack: 1000}  # episodes arrive whole, and the learner goes on meanwhile
eval: {every_steps: 2500, episodes: 5}
