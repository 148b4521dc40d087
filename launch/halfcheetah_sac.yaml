# SAC at the paper's size, with a higher learning rate. Needs the mujoco extra.
env: {id: HalfCheetah-v5}
agent: {name: sac, lr: 1e-3}
run: {env_steps: 300_000, stop_at: 5000}
replay: {min_size: 5000}
learner: {slack: 400} # the learner goes on while the worker collects
workers: {envs: 4}
eval: {every_steps: 10_000}
