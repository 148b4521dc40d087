"""What runs with an empty cache pay for the compiled update: `python -m benchmarks.speed.first_runs compiled|trial`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distreplay.learning.compiled.library import END_WITH_RUN

DISTREPLAY = sys.executable, "-m", "distreplay"


def compiled(folder, variables):
    """The seconds from the command until `halfcheetah_xqc`, as it is, says that its update is compiled."""
    line = [*DISTREPLAY, "train", "halfcheetah_xqc", f"run.dir={folder / 'run'}"]
    start = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=variables) as run:
        for said in run.stdout:
            seconds = time.perf_counter() - start
            print(f"{seconds:5.1f} s: {said}", end="", file=sys.stderr)
            if said.startswith("The update "):
                run.terminate()
                break
        run.communicate()
    assert said.startswith("The update is compiled"), said
    return seconds


def trial(folder, variables):
    """The libraries that the second trial of a search over `agent.lr` builds. Each trial waits for its own."""
    line = [*DISTREPLAY, "sweep", "pendulum_sac", "run.env_steps=1000", "learner.compile=true"]
    line += ["--range", "agent.lr=log:1e-4..1e-2", "--seeds=1", "--out", folder / "search"]
    built = []
    for trials in 1, 2:
        subprocess.run([*line, f"--trials={trials}"], stdout=sys.stderr, env=variables, check=True)
        built.append({(path, path.stat().st_mtime_ns) for path in folder.glob("distreplay/updates/*.so")})
    assert built[0] and len(list(folder.glob("search/trial-*"))) == 2
    return len(built[1] - built[0])


if __name__ == "__main__":
    os.environ.pop(END_WITH_RUN, None)
    with tempfile.TemporaryDirectory() as scratch:
        measure = {"compiled": compiled, "trial": trial}[sys.argv[1]]
        print(measure(Path(scratch), os.environ | {"XDG_CACHE_HOME": scratch}))
