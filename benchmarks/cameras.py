"""Whether an agent learns from two cameras, one through frozen DINOv2 and one through convolutions.

python -m benchmarks.cameras [MODEL] [SEED]

One camera shows only the target and the other only the dot, so a policy needs both.
MODEL is a name on the hub, or a folder.
"""

import sys
import tempfile

import distreplay
from benchmarks.common import machine


def config(model):
    front = {"kind": "dinov2", "model": model, "features": "patches", "latent": 32}
    wrist = {"channels": [16, 16], "kernels": [3, 3], "strides": [2, 2], "latent": 32}
    agent = {"name": "sac", "lr": 1e-3, "tau": 0.05, "temperature": 0.02, "hidden": [128, 128]}
    return {
        "env": {"id": "tests.support.envs.camera:SplitDot-v0"},
        "agent": {**agent, "encoders": {"front": front, "wrist": wrist}},
        "run": {"env_steps": 4000, "stop_at": 0.9, "stop_metric": "success"},
        "replay": {"capacity": 10_000, "gamma": 0.7, "min_size": 1000},
        "workers": {"envs": 16},
        "learner": {"batch_size": 32, "updates_per_step": 0.5, "precision": "bfloat16"},
        "eval": {"every_steps": 500, "episodes": 20, "envs": 20, "video": False, "confirm_episodes": 60},
        "runtime": {"mode": "serial"},
    }


def main(model="facebook/dinov2-small", seed=0):
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        distreplay.train(config(model), f"run.seed={seed}", f"run.dir={folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])
