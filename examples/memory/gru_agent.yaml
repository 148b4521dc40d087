env: {id: distreplay/Cue-v0, kwargs: {delay: 5}}
agent: {name: "gru_agent:GRUAgent", lr: 3e-3, hidden: [32], tau: 0.05, sequences: {length: 6, burn_in: 0}}
run: {env_steps: 20_000, stop_at: 0.95, stop_metric: success}
replay: {capacity: 20_000, n_step: 3}
workers: {envs: 4, epsilon: 0.8}
learner: {batch_size: 32, updates_per_step: 0.1}
eval: {every_steps: 1000, episodes: 40, envs: 40}
