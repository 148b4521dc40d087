# DrQ at the paper's size (9 × 84 × 84) on rendered frames. Meant for a GPU. Needs the mujoco extra and a renderer.
env:
  id: InvertedPendulum-v5
  kwargs: {width: 84, height: 84}
  pixels: true
  action_repeat: 2
  frame_stack: 3
agent: {name: drq, hidden: [1024, 1024]}
run: {env_steps: 100_000}
replay: {capacity: 100_000, shards: 2, n_step: 3}
learner: {batch_size: 128}
eval: {every_steps: 5000, envs: 2}
