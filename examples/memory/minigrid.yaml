# Needs `pip install minigrid`. See an object, walk down a corridor, and go to its twin. A guess scores under 0.5.
extends: memory_r2d2
env: {id: "minigrid:MiniGrid-MemoryS7-v0"}
agent: {sequences: {length: 20, burn_in: 4}}
run: {env_steps: 500_000, stop_at: 0.9, stop_metric: return}
replay: {capacity: 200_000, gamma: 0.97, n_step: 3, storage: {mission: drop}}
eval: {every_steps: 10_000, episodes: 50, max_steps: 60}
