import contextlib
import csv
import json
import re
import subprocess
import sys
import time

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distreplay
from distreplay.checkpoint.store import Checkpoints
from distreplay.config.schema import load_config
from distreplay.runtime import launch

SMALL = (
    "run.env_steps=300 run.stop_at=null agent.hidden=[8] replay.min_size=50 replay.capacity=5000 "
    "learner.batch_size=8 learner.updates_per_step=0.25 eval.every_steps=100 eval.episodes=2 eval.confirm_episodes=2"
)
ODD = "env.id=tests.support.envs.odd:Odd-v0"


def settings(folder, overrides=""):
    return [*re.split(r" +(?=[\w.]+=)", f"{SMALL} {overrides}".strip()), f"run.dir={folder}"]


def train(folder, overrides="", preset="pendulum_sac", **options):
    """A small serial run in this process."""
    return launch.train(load_config(preset, settings(folder, f"runtime.mode=serial {overrides}")), **options)


def on_ray(folder, overrides="", preset="pendulum_sac", callbacks=()):
    """A small run driven from this process, on the `ray_session` fixture. Returns its summary."""
    return distreplay.train(preset, *settings(folder, overrides), callbacks=callbacks)


def pids(folder):
    return {name: place["pid"] for name, place in json.loads((folder / "actors.json").read_text()).items()}


def command(*args, **options):
    return subprocess.run(
        [sys.executable, "-m", "distreplay", *map(str, args)], capture_output=True, text=True, **options
    )


@contextlib.contextmanager
def started(*args, **options):
    """The command in a process group of its own, with its output in `process.stdout`."""
    line = [sys.executable, "-m", "distreplay", *map(str, args)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(line, start_new_session=True, **output, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def scores(folder):
    with (folder / "eval.csv").open() as file:
        return list(csv.DictReader(file))


def newest(folder):
    return Checkpoints(folder / "checkpoints").newest()


def events(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "images": 0, "histograms": 0}).Reload()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
