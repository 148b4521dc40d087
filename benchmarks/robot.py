"""Train Pendulum from a robot on another host, through a cut link and a killed run. Needs root on Linux.

    python -m benchmarks.robot

The robot has its own network namespace, and neither Ray nor torch. It takes 100 steps a second, and notes each of
them. After 3,000 steps its link is cut for 30 s. Ten seconds after that the run is killed, and then resumed.
"""

import json
import os
import secrets
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from benchmarks import lean
from benchmarks.common import machine
from distreplay.datasets import read_dataset
from distreplay.metrics.curves import read_scores
from tests.support.network import Network, why_unavailable

SEEDS, STEPS, CUT_AT, CUT_SECONDS, KILL_AFTER, TARGET = 3, 15_000, 3000, 30, 10, -200
ROBOT = """
import importlib.util, sys, time
import gymnasium, numpy as np
import distreplay
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("ray")
url, seed, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
env, ended, taken, seconds = gymnasium.make("Pendulum-v1"), True, [], []
env.reset(seed=seed)
with distreplay.connect(url, spool="spool", timeout=300, seed=seed) as client:
    due = time.monotonic()
    for step in range(steps):
        if ended:
            client.reset(obs := env.reset()[0])
        start = time.perf_counter()
        action = client.act(obs)
        acted = time.perf_counter() - start
        after, reward, terminated, ended, info = env.step(action)
        start = time.perf_counter()
        client.step(action, after, reward, terminated, ended, info)
        seconds.append(acted + time.perf_counter() - start)
        taken.append([*obs, *action, reward, *after])
        obs, due = after, due + 0.01
        if step == int(sys.argv[4]):
            print("midway", flush=True)
        time.sleep(max(due - time.monotonic(), 0))
    assert client.flush(600)
np.savez("taken.npz", taken=np.array(taken, np.float32), seconds=seconds)
"""


def measure(seed, folder):
    with closing(Network(folder, {"DISTREPLAY_TOKEN": secrets.token_hex(16), "PYTHONPATH": str(lean.ROOT)})) as network:
        trainer, robot = network.add("trainer"), network.add("robot")
        line = ["distreplay", "train", lean.ROOT / "examples/robot/config.yaml", "--resume", "run.dir=run"]
        line += ["ingest.host=0.0.0.0", f"run.seed={seed}", f"run.env_steps={STEPS}", "run.stop_at=null"]
        cache = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))}
        run = trainer.start(*line, log="log", **cache)
        acting = robot.start(lean.robot(), "-c", ROBOT, f"https://{trainer.ip}:7100", seed, STEPS, CUT_AT)
        assert "midway\n" in iter(acting.stdout.readline, ""), (trainer.folder / "log").read_text()
        network.cut = {robot.ip}
        time.sleep(CUT_SECONDS)
        network.cut = set()
        time.sleep(KILL_AFTER)
        for process in psutil.Process(run.pid).children():
            process.kill()
        run.wait()
        run = trainer.start(*line, log="log", **cache)
        said = acting.communicate()[0]
        assert acting.returncode == 0 and run.wait() == 0, said + (trainer.folder / "log").read_text()
    noted, run = np.load(robot.folder / "taken.npz"), trainer.folder / "run"
    stored = [np.column_stack([e.obs[:-1], e.action, e.reward, e.obs[1:]]) for e in read_dataset(run)]
    once = sorted(map(bytes, np.concatenate(stored))) == sorted(map(bytes, noted["taken"]))
    summary, scores = json.loads((run / "summary.json").read_text()), read_scores(run / "eval.csv")
    reached = scores["env_steps"][scores["eval_return"] >= TARGET]
    ms = 1000 * noted["seconds"]
    cells = [
        seed,
        f"{reached[0]:,.0f}" if len(reached) else "never",
        f"{summary['eval_return']:.0f}",
        f"{sum(map(len, stored)):,} of {STEPS:,}, {'each once' if once else 'NOT the same'}",
        summary["lost_steps"],
        *(
            f"{x:.2f}"
            for x in (*np.percentile(ms, [50, 99]), np.percentile(ms.reshape(-1, 1000), 99, 1).max(), ms.max())
        ),
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


if __name__ == "__main__":
    if reason := why_unavailable():
        sys.exit(reason)
    lean.robot()
    print(machine())
    print(f"| seed | steps to {TARGET} | last score | stored | counted as lost | median ms | 99th percentile", end="")
    print(" | that of the worst 10 s | longest |\n" + "|---" * 9 + "|")
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(seed, Path(scratch)), flush=True)
