"""What each piece of home-made machinery saves, against what a library would do in its place.

    python -m benchmarks.speed.machinery [acting] [product] [start]

Times are CPU seconds, which other work on the machine disturbs little. The contenders take turns.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.common import machine

ROUNDS = 9
STARTS = 3
# Runs the command line, after the code in its first argument. The fork server runs that code too.
DRIVER = """
import contextlib, psutil, runpy, sys
from distreplay.runtime.ray import compat, forkserver

def popen(line, popen=psutil.Popen, **options):
    *python, _, module, socket, folder = line
    server = f"{imports}; {undo}; runpy.run_module({module!r}, run_name='__main__')"
    return popen([*python, "-Wignore", "-c", server, socket, folder], **options)

imports = "import contextlib, runpy; from distreplay.runtime.ray import compat, forkserver"
undo = sys.argv.pop(1) or "pass"
psutil.Popen = popen
exec(undo)
runpy.run_module("distreplay", run_name="__main__")
"""
# The code that takes each patch out.
WITHOUT = {
    "nothing": "",
    "the fork server": "forkserver.fork_server_for = lambda config: contextlib.nullcontext()",
    "its import of Ray": "compat.import_for_forks = lambda: None",
    "the launcher": "compat._own_launcher = contextlib.nullcontext",
    "the idle agent": "compat._no_dashboard_agent = contextlib.nullcontext",
    "the forked log monitor": "compat._log_monitor_through = contextlib.nullcontext",
    "leaving out the autoscaler": "compat._no_autoscaler = contextlib.nullcontext",
    "the system config": "compat.SYSTEM_CONFIG = {}",
}


def cpu_seconds(contenders, seconds=0.1):
    """Median CPU seconds for each unit of work. A contender does some, and returns how many units."""
    found = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name, work in contenders.items():
            start = time.process_time()
            units = 0
            while (spent := time.process_time() - start) < seconds:
                units += work()
            found[name].append(spent / units)
    return {name: statistics.median(times[1:]) for name, times in found.items()}


def acting():
    """A worker of `benchmarks.collect`, acting through the NumPy tracer, torch or onnxruntime."""
    from benchmarks.collect import TASKS, worker
    from distreplay.acting.forward import ForwardPasses
    from distreplay.runtime import assembly

    for preset, env_id, count in TASKS.values():
        with contextlib.ExitStack() as stack:
            build = partial(worker, stack, preset, [f"workers.envs={count}"])
            contenders = {"tracer": build()}
            with mock.patch.object(ForwardPasses, "use_graphs"):
                contenders["torch"] = build()
                for name, refreshes in (("onnxruntime", True), ("onnxruntime, never refreshed", False)):
                    with mock.patch.object(assembly, "TorchActor", onnx_actor_class(refreshes)):
                        contenders[name] = build()
            for name, seconds in cpu_seconds(contenders).items():
                print(f"{count} × {env_id}, {name}: {seconds * 1e6:.2f} µs a step", flush=True)


def onnx_actor_class(refreshes):
    """A worker's actor that takes its actions from the exported model. First priorities stay with torch."""
    from distreplay.acting.export.model import OnnxModel
    from distreplay.acting.onnx_actor import OnnxActor
    from distreplay.acting.torch_actor import TorchActor

    class ThroughOnnx(TorchActor):
        def __init__(self, plan, stream, explores):
            super().__init__(plan, stream, explores)
            start = time.process_time()
            self.model = OnnxModel(plan, explores)
            print(f"the export takes {time.process_time() - start:.1f} s", flush=True)
            self.step = OnnxActor(self.model.with_weights(self.agent.weights()), plan.action).step

        def load(self, weights, critics=True):
            super().load(weights, critics)
            if refreshes:
                self.step = OnnxActor(self.model.with_weights(weights.arrays), self.plan.action).step

    return ThroughOnnx


def product():
    """SAC's compiled update on HalfCheetah's shapes, in float32 on one thread, with product.cpp and with torch's."""
    import torch

    torch.set_num_threads(1)
    for width in (64, 256):
        contenders = {"product.cpp": compiled_update(width)}
        with mock.patch("distreplay.learning.compiled.rewrites.suits", return_value=False):
            contenders["torch"] = compiled_update(width)
        for name, seconds in cpu_seconds(contenders).items():
            print(f"{width} × {width}, {name}: {seconds * 1e3:.3f} ms an update", flush=True)


def compiled_update(width, rows=256):
    import torch
    from gymnasium.spaces import Box

    from distreplay.agents.algorithms.sac_settings import SACSettings
    from distreplay.agents.base import Transitions
    from distreplay.agents.build import build_agent
    from distreplay.agents.tensors import tensors_in
    from distreplay.core.spaces import Space
    from distreplay.learning.compiled.build import build
    from distreplay.learning.compiled.library import open_library
    from distreplay.learning.compiled.trace import trace_update
    from distreplay.learning.compiled.update import WARM_UP
    from distreplay.learning.hardware import keep_freed_memory

    keep_freed_memory()
    obs = Space.of(Box(-1, 1, (17,)))
    agent = build_agent(SACSettings(hidden=(width, width)), obs, Space.of(Box(-1, 1, (6,)), "action"))
    now, then = ({path: torch.randn(rows, 17) for path in obs.leaves} for _ in range(2))
    batch = Transitions(now, torch.rand(rows, 6), torch.rand(rows), then, torch.rand(rows), torch.ones(rows), {})
    for _ in range(WARM_UP):
        agent.update(batch)
    trace = trace_update(agent, (batch, {}))
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "update.so")
        programs = [json.loads(trace.program)]
        build(programs, library)
        function = open_library(library, programs, 0)
    inputs = tensors_in(batch)

    def update():
        trace.run(function, inputs)
        return 1

    return update


def start():
    """The CPU time of all of a run's processes until its learner is ready, with each patch of Ray's start taken out."""
    found = {name: [] for name in WITHOUT}
    seconds_to_start("")  # fills the caches
    for _ in range(STARTS):
        for name, undo in WITHOUT.items():
            found[name].append(seconds_to_start(undo))
    usual = {process for start in found["nothing"] for process in start}
    for name, starts in found.items():
        totals = [start.total() for start in starts]
        further = [sum(start[process] for process in start.keys() - usual) for start in starts]
        print(
            f"without {name}: {statistics.median(totals):.1f} s ({min(totals):.1f}–{max(totals):.1f}), "
            f"of which further processes take {min(further):.1f}–{max(further):.1f} s"
        )


def seconds_to_start(undo):
    """CPU seconds by each process's script or title."""
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-u", "-c", DRIVER, undo, "train", "pendulum_sac", f"run.dir={folder}"]
        with psutil.Popen(line, stdout=subprocess.PIPE, text=True) as driver:
            if not any("The learner runs on" in printed for printed in driver.stdout):
                sys.exit("The run did not start.")
            seconds = Counter()
            for process in (driver, *driver.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    scripts = [Path(word).name for word in process.cmdline() if word.endswith(".py")]
                    name = scripts[0] if scripts else process.name()
                    seconds[name] += sum(process.cpu_times()[:4])  # its own, and of its children that have ended
            driver.terminate()
            driver.communicate()
    return seconds


def main():
    parts = {part.__name__: part for part in (acting, product, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    names = parser.parse_args().parts or parts
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print(machine())
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
