"""Flood a run with large messages, and compare its peak of memory with what `check` gives. Linux only.

    python -m benchmarks.faults.ingest_memory [MODE ...]

The memory is the sum over the run's processes, with shared pages counted once (PSS), sampled 20 times a second.
The values are noise, so no frame compresses. 200 more connections stand still in the middle of a message meanwhile.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from benchmarks.common import machine
from distreplay.checks.preflight import prepare
from distreplay.client.failures import RunAway
from distreplay.client.http import Endpoint
from distreplay.config.schema import load_config
from distreplay.runtime.needs import Needs

PART_BYTES = 32_000_000
STALLED = 200
COMMON = (
    "workers.count=0 env.id='' run.env_steps=1e9 run.stop_at=null agent.hidden=[8] learner.batch_size=2 "
    "learner.updates_per_step=1e-9 replay.min_size=2"
)
WHOLE = "agent.name=sac agent.self_imitation={}"  # which needs whole episodes
# The overrides, the observation's shape and dtype, the steps of a message, and how many are sent at once.
FLOODS = {
    "32 of 30 MB": ("replay.capacity=10000", (7500,), "float32", 1000, 32),
    "4 whole episodes of 490 MB": (f"replay.capacity=600 {WHOLE}", (480, 640, 3), "uint8", 530, 4),
}


def message(shape, dtype, steps):
    rng = np.random.default_rng(0)
    obs = rng.integers(256, size=(steps + 1, *shape), dtype=np.uint8).astype(dtype, copy=False)
    tensors = {"obs": obs, "action": np.zeros((steps, 1)), "reward": np.ones(steps), "terminated": np.array(True)}
    return safetensors.numpy.save({f"0/{name}": values for name, values in tensors.items()})


def send(run, endpoint, actor, body):
    """Returns once the run has stored the message."""
    offset = 0
    while True:
        path = f"actors/{actor}/steps?first=0&message=m&size={len(body)}&offset={offset}"
        try:
            answer = json.loads(endpoint.request(path, body[offset : offset + PART_BYTES]).body)
        except RunAway:
            assert run.poll() is None, "The run has ended."
            time.sleep(1)
            continue
        if "stored" in answer:
            return
        offset = answer["received"]


def memory(run):
    total = 0
    for process in (run, *run.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def measure(name, mode, folder):
    overrides, shape, dtype, steps, count = FLOODS[name]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    spaces = {"obs": {"shape": shape, "dtype": dtype}, "action": {"low": [-1], "high": [1]}}
    words = f"{COMMON} {overrides} runtime.mode={mode} ingest.port={port} run.dir={folder}/run".split()
    words.append(f"env.spaces={json.dumps(spaces)}")
    needs = Needs(prepare(load_config("pendulum_sac", words)))
    token = secrets.token_hex(16)
    endpoint = Endpoint(f"http://127.0.0.1:{port}", token, None)
    body = message(shape, dtype, steps)
    line = [sys.executable, "-m", "distreplay", "train", "pendulum_sac", *words]
    with contextlib.ExitStack() as stack:
        variables = {**os.environ, "DISTREPLAY_TOKEN": token}
        run = stack.enter_context(psutil.Popen(line, env=variables, stdout=subprocess.DEVNULL))
        stack.callback(run.terminate)
        send(run, endpoint, "first", message(shape, dtype, 1))
        peak = idle = memory(run)
        for index in range(STALLED):
            stalled = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            head = f"POST /v1/actors/stalled-{index}/steps?first=0 HTTP/1.1\r\nHost: run\r\n"
            head += f"Authorization: Bearer {token}\r\nContent-Length: 30000000\r\n\r\n"
            stalled.sendall(head.encode() + bytes(500_000))
        pool = stack.enter_context(ThreadPoolExecutor(count))
        sending = [pool.submit(send, run, endpoint, f"actor-{index}", body) for index in range(count)]
        while not all(one.done() for one in sending):
            peak = max(peak, memory(run))
            time.sleep(0.05)
        for one in sending:
            one.result()
    given = needs.setup.replay.bytes + needs.process_bytes
    return f"| {name} | {mode} | {idle / 1e9:.2f} | {peak / 1e9:.2f} | {given / 1e9:.2f} |"


if __name__ == "__main__":
    print(machine())
    print("| messages | mode | GB before | at the peak | by `check` |\n" + "|---" * 5 + "|")
    for mode in sys.argv[1:] or ["serial", "ray"]:
        for name in FLOODS:
            with tempfile.TemporaryDirectory() as scratch:
                print(measure(name, mode, Path(scratch)), flush=True)
