# Needs `pip install shimmy dm_control`.
env: {id: "shimmy:dm_control/cartpole-swingup-v0", action_repeat: 4}
agent: {name: sac, lr: 1e-3, hidden: [128, 128], tau: 0.02, temperature: 0.1}
run: {env_steps: 50_000, stop_at: 750}
replay: {capacity: 100_000, n_step: 3}
learner: {batch_size: 128}
eval: {every_steps: 2500, episodes: 5}
