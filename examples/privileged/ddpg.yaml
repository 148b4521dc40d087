# distreplay train examples/privileged/ddpg.yaml
env: {id: "hover:Hover", max_episode_steps: 50}
agent: {name: "ddpg:DDPG", lr: 1e-3, hidden: [64, 64], tau: 0.02}
run: {env_steps: 20_000, stop_at: -20}
replay: {capacity: 100_000, n_step: 3, gamma: 0.95, min_size: 500}
workers: {envs: 4}
learner: {batch_size: 128, updates_per_step: 0.25}
eval: {every_steps: 500, episodes: 20, envs: 20}
runtime: {mode: serial}
