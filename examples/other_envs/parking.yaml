# Needs `pip install highway-env`. Its crash penalty lies outside compute_reward, so relabelled steps keep it.
env: {id: "highway_env:parking-v0"}
agent: {name: tqc, lr: 1e-3, hidden: [128, 128], quantiles: 16, drop: 1, tau: 0.02, normalize: true, temperature: 0.1}
run: {env_steps: 100_000, stop_at: 0.9, stop_metric: success}
replay:
  capacity: 200_000
  gamma: 0.95
  hindsight: {strategy: future, residual: true}
eval: {every_steps: 10_000, episodes: 20}
