# Flip 50 bits to match a goal: DQN with hindsight.
extends: bitflip_her
env: {kwargs: {bits: 50}}
agent: {lr: {start: 5e-4, end: 1e-4, steps: 300_000}, tau: 0.005, huber: false}
run: {env_steps: 2_000_000}
replay: {capacity: 1_000_000, shards: 1, hindsight: {strategy: episode}}
workers: {count: 1, envs: 16, epsilon: 0.6}
learner: {batch_size: 256}
eval: {every_steps: 25_000}
