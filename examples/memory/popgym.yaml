# Needs `pip install popgym`. Its popgym-RepeatFirstEasy-v0 takes the same settings. The most that either pays is 1.
extends: memory_r2d2
env: {id: "popgym:popgym-RepeatPreviousEasy-v0"}
agent: {lr: 2e-3, sequences: {length: 52}}
run: {env_steps: 200_000, stop_at: 0.95, stop_metric: return}
replay: {gamma: 0.5, n_step: 1}
learner: {batch_size: 16}
eval: {every_steps: 5000, episodes: 50}
