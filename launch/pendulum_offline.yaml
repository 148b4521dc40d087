# TD3 with behaviour cloning, from a dataset alone. `make data` records it. With no workers, steps are updates.
env: {id: Pendulum-v1}
agent: {name: td3, hidden: [64, 64], tau: 0.02, normalize: true, behaviour_cloning: 2.5}
run: {env_steps: 20_000, stop_at: -250}
replay: {capacity: 100_000, gamma: 0.98}
demos: {path: data/pendulum-v0, share: 0}
workers: {count: 0}
eval: {every_steps: 500, episodes: 20, envs: 20}
