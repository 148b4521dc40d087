# distreplay train examples/vector_env/config.yaml
env: {id: "pucks:Pucks", vector: true}
agent: {name: sac, lr: 3e-3, hidden: [64, 64], tau: 0.02}
run: {env_steps: 200_000, stop_metric: success, stop_at: 0.95}
replay: {gamma: 0.95}
workers: {envs: 64}
learner: {updates_per_step: 0.05}
eval: {every_steps: 3200, episodes: 40, envs: 40}
