# The settings of halfcheetah_xqc on Hopper, for 50,000 steps. Needs the mujoco extra.
extends: halfcheetah_xqc
env: {id: Hopper-v5}
run: {env_steps: 50_000, stop_at: null}
