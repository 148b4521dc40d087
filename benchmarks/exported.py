"""Train each preset briefly, export it, and play it from an environment that has only NumPy and onnxruntime.

    python -m benchmarks.exported [PRESET...]

The env stays in this process. At each step the ONNX model's action is executed, and compared with the torch policy's.
The score is compared with that of the torch policy's own episodes, from the same seeds.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import distreplay
from benchmarks.lean import onnxruntime_only
from distreplay.checks.preflight import policy_factory
from distreplay.cli.runs import export_policy
from distreplay.config.presets import presets
from distreplay.config.schema import load_config

EPISODES, MOST_STEPS = 3, 100
BRIEF = """
    runtime.mode=serial run.env_steps=400 run.stop_at=null replay.min_size=200 replay.capacity=50_000
    learner.batch_size=16 learner.updates_per_step=0.1 eval.episodes=1 eval.max_steps=5 eval.video=false
    eval.confirm_episodes=0
"""
PLAYER = """
import json, sys
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
names = [output.name for output in session.get_outputs()]
for line in sys.stdin:
    given = {name: np.array(values, dtype) for name, (values, dtype) in json.loads(line).items()}
    print(json.dumps({name: x.tolist() for name, x in zip(names, session.run(None, given))}), flush=True)
"""


def play(env, policy, player=None):
    """Return the mean score, and the largest difference between the player's actions and the policy's."""
    space, total, largest = policy.plan.obs, 0.0, 0.0
    for seed in range(EPISODES):
        (obs, info), memory = env.reset(seed=seed), np.zeros((1, policy.module.memory_size))
        policy.reset()
        for _ in range(MOST_STEPS):
            action = policy(obs, info)
            if player:
                given = {
                    p: ([np.asarray(x).tolist()], space.leaves[p].dtype.name) for p, x in space.flatten(obs).items()
                }
                given |= {"memory": (memory.tolist(), "float32")} if memory.size else {}
                print(json.dumps(given), file=player.stdin, flush=True)
                found = json.loads(player.stdout.readline())
                theirs, memory = np.array(found["action"][0], action.dtype), np.array(found.get("next_memory", memory))
                action, largest = theirs[()], max(largest, float(np.abs(theirs - action).max()))
            obs, reward, terminated, truncated, info = env.step(action)
            total += reward
            if terminated or truncated:
                break
    return total / EPISODES, largest


def measure(preset, folder):
    config, file = load_config(preset), folder / "policy.onnx"
    envs = [] if config.offline else ["workers.count=1", "workers.envs=1"]
    with contextlib.redirect_stdout(io.StringIO()):
        distreplay.train(preset, *BRIEF.split(), *envs, *["run.env_steps=20"] * config.offline, f"run.dir={folder}")
        export_policy(str(folder), file)
    config = load_config(folder / "config.yaml")
    policy, factory = distreplay.load_policy(folder), policy_factory(config, config.eval_env)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        factory() as env,
        factory() as twin,
        subprocess.Popen([onnxruntime_only(), "-I", "-c", PLAYER, file], **pipes) as player,
    ):
        (ours, _), (theirs, largest) = play(twin, policy), play(env, policy, player)
    return f"| `{preset}` | {largest:.1g} | {ours:.6g} | {theirs:.6g} |"


if __name__ == "__main__":
    print("| preset | largest difference of actions | torch's score | ONNX's score |\n|---|---|---|---|")
    for name in sys.argv[1:] or presets():
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(name, Path(scratch, "run")), flush=True)
