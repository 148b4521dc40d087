"""The check for a GPU's owner: the GPU tests, each agent's updates a second, and whole serial runs. It needs no Ray.

    make gpu-check
    make gpu-check DEVICE=cpu    # only tries the check itself: on the fake GPU, and with tiny networks

Each part is a process with a time limit, so the check ends within 8 minutes and writes its table whatever fails.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.common import machine
from tests.support.learners import LOADS, learner

ROOT = Path(__file__).parents[1]
TESTS = "tests/gpu/test_gpu.py", "tests/gpu/test_graphs.py"
RUNS = {
    "pendulum_sac": (),
    "pendulum_sac, beside the learner": ("replay.on_learner=true", "workers.on_learner=true"),
}
TESTS_END, RATES_END, RUNS_END = 190, 360, 460  # seconds after the start, at which each part is stopped
OUT_OF_TIME = 75  # the exit code of a run that reached run.max_seconds
WARM_UP = 24  # updates, after which every load's usual phases are captured
TURNS, TURN_SECONDS = 3, 0.6


def seconds_until(end):
    return end - (time.time() - psutil.Process().create_time())


def python(*args, seconds):
    """Run Python, and pass its output on. Returns that output, and None or what went wrong."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run([sys.executable, "-u", *args], cwd=ROOT, timeout=seconds, **pipes)
        output = done.stdout
        failure = None if done.returncode in (0, OUT_OF_TIME) else f"FAILED with exit code {done.returncode}"
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"STOPPED after {seconds:.0f} s"
    print(output.decode(errors="replace"), flush=True)
    return output.decode(errors="replace"), failure


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def table(*names):
    return [row(*names), "|---" * len(names) + "|"]


def tests(device):
    output, failure = python("-m", "pytest", "-q", "-rfE", *TESTS, seconds=seconds_until(TESTS_END))
    lines = output.splitlines()
    failed = [f"- {line}" for line in lines if line.startswith(("FAILED", "ERROR"))]
    return [f"Tests{' on the fake GPU' * (device == 'cpu')}: {''.join(lines[-1:])}", *failed], failure


def rates(device):
    options = f"--device={device}", "--only-rates"
    output, failure = python("-m", "benchmarks.gpu", *options, seconds=seconds_until(RATES_END))
    names = "plain eager update", "our update", "× plain", "whole learner", "of which drawing", "how ours runs"
    return [*table("updates a second", *names), *(line for line in output.splitlines() if line[:1] == "|")], failure


def runs(device):
    lines = table("serial run", "ended", "env steps", "updates", "seconds", "test return")
    failures = []
    seconds = seconds_until(RUNS_END) / len(RUNS)
    for name, more in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run")
            settings = "runtime.mode=serial", f"learner.device={device}", f"run.dir={folder}", *more
            settings += ("run.env_steps=600", "eval.episodes=2") if device == "cpu" else ("run.max_seconds=30",)
            _, failure = python("-m", "distreplay", "train", "pendulum_sac", *settings, seconds=seconds)
            if failure:
                failures.append(f"{name} {failure}")
                continue
            summary = json.loads((folder / "summary.json").read_text())
        figures = (summary[key] for key in ("env_steps", "updates", "seconds", "test_return"))
        lines.append(row(name, summary["status"], *("" if x is None else f"{x:,.0f}" for x in figures)))
    return lines, "; ".join(failures) or None


def batches_of(one):
    """Make one update with this eager learner, and return the batches that its agent was given."""
    given = []
    step, update = one._step, one._step.update
    step.update = lambda batch, **further: (given.extend((batch, further)), update(batch, **further))[1]
    one.learn(1, 0.4, np.inf)
    return given


def rate_of(update, device, seconds):
    """Updates a second. The clock stops once the device has done them all."""
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for _ in range(4):
            update()
        count += 4
        if device == "cuda" and count % 16 == 4:  # or the queue could grow by many seconds
            torch.cuda.synchronize()
    if device == "cuda":
        torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def measure(load, device):
    """A row of medians. The first two sides repeat one batch on the device; the learner draws from a shard."""
    # As on Ray, kernels need not repeat. The plain side gets TF32 in convolutions, as by default in torch.
    options = {"small": True, "batch_size": 8} if device == "cpu" else {"on_ray": True}
    seconds = TURN_SECONDS / (10 if device == "cpu" else 1)
    plain, _ = learner(load, device, precision="float32", cuda_graph=False, **options)
    batch, further = batches_of(plain)
    whole, _ = learner(load, device, **options)
    note = whole.learn(WARM_UP, 0.4, np.inf).note
    sides = [lambda: plain.agent.update(batch, **further), lambda: whole._step.update(batch, **further)]
    found = []
    for _ in range(TURNS):
        updates, start = whole.learn(0, 0.4, 0).updates, time.perf_counter()
        report = whole.learn(10**6, 0.4, seconds)
        took = time.perf_counter() - start
        alone = [rate_of(side, device, seconds) for side in sides]
        found.append([*alone, (report.updates - updates) / took, report.waited / took])
    eager, ours, learning, drawing = np.median(found, 0)
    cells = f"{eager:,.0f}", f"{ours:,.0f}", f"{ours / eager:.2f}", f"{learning:,.0f}", f"{drawing:.0%}"
    return row(load, *cells, whole._step.note or note or whole.device())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"), help="where the table goes")
    parser.add_argument("--only-rates", action="store_true", help="print the rows of updates a second, and no more")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"gpu-check needs a GPU, but torch {torch.__version__} finds none. Run it with a CUDA build of torch on a "
            "machine with a GPU. To try the check itself here, run: make gpu-check DEVICE=cpu"
        )
    if args.only_rates:
        for load in LOADS:
            print(measure(load, args.device), flush=True)
        return

    name = torch.cuda.get_device_name() if args.device == "cuda" else "No GPU: a trial with tiny networks"
    report = [f"# {name}", "", f"torch {torch.__version__}, {machine()}"]
    failures = []
    for part in (tests, rates, runs):
        print(f"Checking the {part.__name__}…", flush=True)
        lines, failure = part(args.device)
        failures += [failure] if failure else []
        report += ["", *lines, *(["", f"**The {part.__name__}: {failure}.**"] if failure else [])]
        args.out.write_text("\n".join(report) + "\n")
    print("\n".join(report), f"\n\nThis is in {args.out}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
