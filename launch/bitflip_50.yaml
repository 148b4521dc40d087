# Flip 50 bits to match a goal: DQN with hindsight.
extends: bitflip_her
env: {kwargs: {bits: 50}}
run: {env_steps: 1_000_000}
