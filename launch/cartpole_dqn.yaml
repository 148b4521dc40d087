# Double, dueling DQN with priorities and 3-step returns.
env: {id: CartPole-v1}
agent: {name: dqn, lr: 1e-3, hidden: [128, 128], tau: 0.02, grad_clip: 10}
run: {env_steps: 100_000, stop_at: 475}
replay: {capacity: 100_000, n_step: 3, priority: {}}
workers: {envs: 4}
learner: {batch_size: 64, updates_per_step: 0.5}
eval: {every_steps: 1000}
