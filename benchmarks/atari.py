"""Run `atari_apex` on Pong, kill it after 100,000 steps, and resume it. Reports rates and memory, not a score.

python -m benchmarks.atari
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.common import machine, memory_of

STEPS = 100_000


def checkpoint(run):
    manifests = sorted(run.glob("checkpoints/[0-9]*/manifest.json"))
    return json.loads(manifests[-1].read_text())["ledger"] if manifests else {"env_steps": 0}


def main():
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run, program = Path(folder, "run"), [sys.executable, "-m", "distreplay"]
        settings = [f"run.dir={run}", "checkpoint.every_seconds=30", "eval.episodes=1", "eval.video=false"]
        settings.append("eval.confirm_episodes=0")
        with psutil.Popen([*program, "train", "atari_apex", *settings], stdout=subprocess.DEVNULL) as driver:
            while (saved := checkpoint(run))["env_steps"] < STEPS:
                assert driver.poll() is None
                time.sleep(2)
            print(f"Killed after {saved['env_steps']:,} steps and {saved['updates']} updates, ", end="")
            print(f"{saved['seconds']:.0f} s in, with {memory_of(driver) / 1e9:.1f} GB in all its processes.")
            driver.kill()
        rates = EventAccumulator(str(run), {"scalars": 0}).Reload().Scalars("rate/env_steps_per_second")
        before, after = (np.mean([p.value for p in rates if (p.step > 50_000) == late]) for late in (False, True))
        print(f"Env steps a second: {before:.0f} before learning starts, {after:.0f} after.")
        print(f"Updates a second, batch 512: {saved['updates'] / saved['learning_seconds']:.2f}", flush=True)
        budget = f"run.env_steps={saved['env_steps'] + 5000}"
        subprocess.run([*program, "resume", run, budget], stdout=subprocess.DEVNULL, check=True)
        print("After the resume:", (run / "summary.json").read_text())


if __name__ == "__main__":
    main()
