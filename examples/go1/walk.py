"""Play an exported Go1 policy in the simulator as it ships. It needs NumPy, onnxruntime and EnvPool, and no distreplay.

python walk.py go1.onnx [EPISODES]
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import envpool
import numpy as np
import onnxruntime

ENVS = 8
REPEAT = 2  # the preset's env.action_repeat, which is not in the model


def play(policy, envs):
    """Return the score of one episode in each env."""
    obs, _ = envs.reset()
    returns = np.zeros(ENVS)
    is_playing = np.ones(ENVS, bool)
    while is_playing.any():
        (action,) = policy.run(["action"], {"state": obs["state"]})
        for _ in range(REPEAT):
            obs, reward, terminated, truncated, _ = envs.step(action)
            returns += reward * is_playing
            is_playing &= ~(terminated | truncated)
    return returns


def main(path, episodes=64):
    policy = onnxruntime.InferenceSession(path)
    envs = envpool.make_gymnasium("Go1JoystickFlatTerrain-v1", num_envs=ENVS, seed=2027)
    returns = np.concatenate([play(policy, envs) for _ in range(0, int(episodes), ENVS)])
    error = returns.std(ddof=1) / len(returns) ** 0.5
    print(f"return {returns.mean():.1f}, with a standard error of {error:.1f}, over {len(returns)} episodes")


if __name__ == "__main__":
    main(*sys.argv[1:])
