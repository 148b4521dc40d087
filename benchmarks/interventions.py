"""How much sooner a sparse task is learned when a scripted operator takes over now and then.

    python -m benchmarks.interventions

A peg in a plane must be brought within 0.1 of a socket behind a wall, in 60 steps. The only reward is 1 at the socket.
The operator takes over for 5 steps whenever the last 5 brought the peg no nearer along its way. An episode with any
help counts as a failure. The robot takes up to 200 steps a second, and waits if the learner falls 500 steps behind.
"""

import json
import math
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import distreplay
from benchmarks.common import machine

SEEDS, BUDGET, EPISODE, PATIENCE, MOST_BEHIND, MIN_SIZE = 3, 30_000, 60, 5, 500, 200
SOCKET, CORNER, RADIUS, SPEED = np.array([0.6, -0.5]), np.array([0.0, 0.5]), 0.1, 0.1
CONFIG = f"""
env: {{spaces: {{obs: {{shape: [2], low: -1, high: 1}}, action: {{shape: [2], low: -1, high: 1}}}}}}
agent: {{name: sac, lr: 1e-3, hidden: [64, 64], torso: layer_norm, temperature: 0.01}}
run: {{env_steps: {BUDGET}, stop_at: 0.9, stop_metric: success}}
replay: {{capacity: 100_000, gamma: 0.95, min_size: {MIN_SIZE}}}
workers: {{count: 0}}
learner: {{compile: true}}
eval: {{every_steps: 250, episodes: 20, confirm_episodes: 0}}
"""


def moved(peg, action):
    """The wall is the line x = 0, up to y = 0.2."""
    after = np.clip(peg + SPEED * np.asarray(action), -1, 1)
    if (peg[0] < 0) != (after[0] < 0) and min(peg[1], after[1]) < 0.2:
        after[0] = peg[0]
    return after


def way_left(peg):
    return math.dist(peg, SOCKET) if peg[0] >= 0 else math.dist(peg, CORNER) + math.dist(CORNER, SOCKET)


def operator(peg):
    towards = (SOCKET if peg[0] >= 0 else CORNER + np.array([0.05, 0])) - peg
    return towards / max(np.abs(towards).max(), SPEED)


def episode(client, rng, helps):
    """Play one, with the info keys of gym-hil. Returns its steps, and those of them that were the operator's."""
    peg, ways, helping, helped = rng.uniform([-0.9, -0.9], [-0.3, 0.0]), [], 0, 0
    client.reset(peg)
    for step in range(1, EPISODE + 1):
        action, ways = client.act(peg), [*ways, way_left(peg)]
        if helps and not helping and len(ways) > PATIENCE and ways[-1] >= ways[-1 - PATIENCE] - SPEED:
            helping = PATIENCE
        info = {"is_intervention": helping > 0, "teleop_action": operator(peg) if helping else action}
        peg, helped, helping = moved(peg, info["teleop_action"]), helped + (helping > 0), max(helping - 1, 0)
        success = math.dist(peg, SOCKET) < RADIUS
        client.step(action, peg, float(success), success, step == EPISODE, info | {"succeed": success})
        time.sleep(0.005)
        if success:
            break
    return step, helped


def measure(seed, helps, folder):
    """Return the steps to 90%, or infinity, and the operator's steps."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    (folder / "config.yaml").write_text(CONFIG)
    line = [sys.executable, "-m", "distreplay", "train", "config.yaml", "run.dir=run", f"run.seed={seed}"]
    rng, steps, helped = np.random.default_rng(seed), 0, 0
    with subprocess.Popen([*line, f"ingest.port={port}"], cwd=folder, stdout=subprocess.DEVNULL) as run:
        url, options = f"http://127.0.0.1:{port}", {"timeout": 300, "refresh_seconds": 0.25, "seed": seed}
        client = distreplay.connect(url, spool=folder / "spool", **options)
        while run.poll() is None:
            if steps - MIN_SIZE - client.policy_updates > MOST_BEHIND:
                time.sleep(0.05)
            else:
                steps, helped = np.add((steps, helped), episode(client, rng, helps))
        client.close(timeout=0)
    assert run.returncode == 0
    summary = json.loads((folder / "run/summary.json").read_text())
    return summary["eval_at"] if summary["status"] == "solved" else math.inf, helped


if __name__ == "__main__":
    os.environ["DISTREPLAY_TOKEN"] = secrets.token_hex(16)
    print(f"{machine()}\n| operator | steps to 90%, by seed | median | the operator's steps |\n|---|---|---|---|")
    for helps in (True, False):
        found = []
        for seed in range(SEEDS):
            with tempfile.TemporaryDirectory() as scratch:
                found.append(measure(seed, helps, Path(scratch)))
        steps, helped = zip(*found, strict=True)
        each, median = "; ".join(f"{x:,}" for x in steps), statistics.median(steps)
        row = f"| {'with' if helps else 'without'} | {each} | {median:,} | {'; '.join(f'{x:,}' for x in helped)} |"
        print(row.replace("inf", "never"), flush=True)
