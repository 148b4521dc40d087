# DQN on Gymnasium's vector CartPole, which steps 256 envs in one call. Steps are cheap, so it takes many for an update.
env: {id: CartPole-v1, vector: true}
agent: {name: dqn, lr: 1e-3, hidden: [64, 64], tau: 0.02, grad_clip: 10}
run: {env_steps: 3_000_000, stop_at: 475}
replay: {capacity: 500_000, min_size: 10_000, n_step: 3, priority: {}}
workers: {envs: 256, piece_steps: 50}
learner: {batch_size: 256, updates_per_step: 0.01}
eval: {every_steps: 25_600, envs: 10}
