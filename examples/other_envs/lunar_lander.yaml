# Needs `pip install box2d`.
env: {id: LunarLander-v3}
agent: {name: dqn, lr: 6e-4, hidden: [256, 256], tau: 0.01, grad_clip: 10}
run: {env_steps: 300_000, stop_at: 200}
replay: {capacity: 100_000, n_step: 3, priority: {}}
workers: {envs: 4}
learner: {batch_size: 128, updates_per_step: 0.5}
