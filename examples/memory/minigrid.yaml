# Needs `pip install minigrid`. See an object, walk down a corridor, and go to its twin. A guess scores about 0.5.
extends: memory_r2d2
env:
  id: "minigrid:MiniGrid-MemoryS7-v0"
  wrappers: ["minigrid.wrappers:OneHotPartialObsWrapper"]  # as codes, a key and a ball are 5 and 6
agent: {images: [], normalize: true, sequences: {length: 16, burn_in: 4}}
run: {env_steps: 500_000, stop_at: 0.9, stop_metric: return}
replay: {capacity: 200_000, gamma: 0.97, n_step: 3, storage: {mission: drop}}
workers: {epsilon: 0.7}
eval: {every_steps: 10_000, episodes: 50, max_steps: 60}
