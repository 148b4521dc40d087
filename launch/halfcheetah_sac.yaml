# SAC at the paper's size, with a higher learning rate. Needs the mujoco extra.
env: {id: HalfCheetah-v5}
agent: {name: sac, lr: 1e-3}
run: {env_steps: 300_000, stop_at: 5000}
replay: {min_size: 5000}
learner: {slack: 400} # the steps of 4 envs arrive 800 at a time, and the learner goes on meanwhile
workers: {envs: 4}
eval: {every_steps: 10_000}
