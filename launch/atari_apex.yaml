# Ape-X with the paper's settings, but Adam in place of RMSProp, and 16 envs in place of 360 actors.
# Meant for a GPU; the replay takes 14 GB when full. Needs the atari extra.
env: {id: ALE/Pong-v5, kwargs: {repeat_action_probability: 0}, atari: true, frame_stack: 4}
agent: {name: dqn, lr: 6.25e-5, hidden: [], tau: 1, target_every: 2500, grad_clip: 40}
run: {env_steps: 50_000_000}
replay:
  capacity: 2_000_000
  shards: 2
  n_step: 3
  min_size: 50_000
  priority: {alpha: 0.6, beta: 0.4, beta_final: 0.4}
  reward_clip: {low: -1, high: 1}
workers: {count: 2, envs: 8, epsilon: 0.4, random_steps: 0, piece_steps: 100}
learner: {batch_size: 512, updates_per_step: null}
eval: {every_steps: 250_000, max_steps: 27_000}
checkpoint: {every_seconds: 600}
