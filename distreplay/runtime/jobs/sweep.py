"""Many runs of one config, over seeds and a grid. Each is `train --resume`, so a sweep can simply be run again."""

import contextlib
import itertools
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from distreplay.checkpoint.mirrored import readable, run_folder
from distreplay.config.own_files import data_paths
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config, load_config
from distreplay.errors import InputError
from distreplay.files import make_folder
from distreplay.metrics.curves import experiment
from distreplay.runtime.jobs.client import Jobs
from distreplay.runtime.jobs.submit import submit
from distreplay.runtime.signals import CTRL_C, STOPPED_EARLY, StopSignals

MAX_TRIALS = 1000
MAY_CHANGE = (
    "runtime.",
    "learner.device",
    "learner.threads",
    "workers.threads",
    "workers.hang_seconds",
    "eval.workers",
)


@dataclass(frozen=True)
class Trial:
    name: str  # its folder within the sweep's
    command: list[str]  # the arguments of `distreplay` that start or resume it
    config: Config


def plan(source: str, overrides: Sequence[str], grid: Sequence[str], seeds: int, out: str) -> list[Trial]:
    """Return a trial for each seed at each point of the grid. A bad config is refused here, before any run starts."""
    axes = [axis(text) for text in grid]
    keys = [text.partition("=")[0].strip() for text in (*grid, *overrides)]
    if "run.dir" in keys or "run.seed" in keys[: len(grid)] or len(set(keys[: len(grid)])) < len(grid):
        raise InputError(
            "A sweep sets run.dir and run.seed itself, and takes each --grid key once. Use --out and --seeds."
        )
    points = list(itertools.islice(itertools.product(*axes), MAX_TRIALS + 1))
    if len(points) * seeds > MAX_TRIALS:
        raise InputError(f"The sweep has more than {MAX_TRIALS:,} runs, which is the limit. Split it.")
    trials = {}
    for point in points:
        first = load_config(source, [*overrides, *point]).run.seed
        for seed in range(first, first + seeds):
            name = "/".join(
                filter(None, [",".join(re.sub(r"[^\w.=+-]+", "_", part) for part in point), f"seed-{seed}"])
            )
            if name in trials:
                raise InputError(f"Two points of the grid would share the folder {name}. Remove one.")
            # To the full budget, so that the curves can be compared, unless the user says otherwise.
            words = ["run.stop_at=null", *overrides, *point, f"run.seed={seed}", f"run.dir={out.rstrip('/')}/{name}"]
            trials[name] = Trial(name, ["train", "--resume", source, *words], load_config(source, words))
    return list(trials.values())


def refuse_other_runs(trials: Sequence[Trial]) -> None:
    """Refuse a trial whose folder holds a run with other settings, which would be mistaken for its result."""
    for trial in trials:
        if not run_folder(location := str(trial.config.run.dir)).holds_run():
            continue
        with readable(location, ("config.yaml",)) as folder:
            earlier = read_config(Config, folder.config)
        moved = data_paths(earlier) if earlier.runtime.address else {}  # a job has copies, in a folder of its own
        before, now = settings_of(earlier), settings_of(trial.config.resolved(earlier))
        refuse_changes(f"{location} holds a run", before, now, (*MAY_CHANGE, *moved))


def refuse_changes(what: str, before: Mapping[str, str], now: Mapping[str, str], free: tuple[str, ...]) -> None:
    """Refuse the first setting that differs, but for those whose keys start with one of `free`."""
    for key in {**before, **now}:
        if before.get(key) != now.get(key) and not key.startswith(free):
            raise InputError(
                f"{what} with {key}={before.get(key, 'null')}, and this sweep gives {now.get(key, 'null')}. "
                "Undo that, or choose another --out."
            )


def settings_of(config: Config) -> dict[str, str]:
    """The settings that identify an experiment, by dotted key.

    A stored config is compared through this and not as its text, which lacks the settings of later releases.
    """
    return experiment(yaml.safe_load(dump(config)))


def run_here(trials: Sequence[Trial], logs: Path, parallel: int) -> int:
    """Run the trials as processes of this machine, and return the exit status. On a stop signal, every run saves."""
    running: list[subprocess.Popen] = []

    def begin(trial: Trial) -> Callable[[], int | None]:
        running.append(start(trial, logs))
        return running[-1].poll

    with StopSignals() as signals:
        try:
            status = _run(trials, begin, parallel, lambda: signals.received is not None)
        finally:
            stop(running)
    return status if signals.received is None else interrupted(signals.received)


def start(trial: Trial, logs: Path) -> subprocess.Popen:
    log = logs / f"{trial.name}.log"
    make_folder(log.parent)
    with log.open("a") as file:
        line = [sys.executable, "-m", "distreplay", *trial.command]
        process = subprocess.Popen(line, stdout=file, stderr=file, start_new_session=True)
    print(f"Started {trial.name}; its log is {log}.", flush=True)
    return process


def stop(processes: Sequence[subprocess.Popen]) -> None:
    """Have runs save and end, and wait for that."""
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()


def interrupted(by: int) -> int:
    """Say how to go on after a stop signal, and return the exit status."""
    with contextlib.suppress(OSError):  # after SIGHUP, the terminal is gone
        print("The runs have saved. Run the same command to go on.", flush=True)
    return CTRL_C if by == signal.SIGINT else STOPPED_EARLY


def run_on(jobs: Jobs, trials: Sequence[Trial], parallel: int) -> int:
    """Run the trials as jobs on a cluster. A job that is still going from an earlier call is watched, not repeated."""
    live = [state for state in jobs.runs() if state.exit_status is None]

    def start(trial: Trial) -> Callable[[], int | None]:
        same = (state.job for state in live if f"/{state.run_dir}".endswith(f"/{trial.config.run.dir}"))
        job = next(same, None) or submit(jobs, trial.config, trial.name, resume=True)
        print(f"{trial.name} is the job {job}.", flush=True)
        return lambda: jobs.state(job).exit_status

    with contextlib.suppress(KeyboardInterrupt):
        return _run(trials, start, parallel, lambda: False)
    print("\nThe runs that have started go on. Run the same command for the rest.")
    return CTRL_C


def _run(
    trials: Sequence[Trial], start: Callable[[Trial], Callable[[], int | None]], parallel: int, stop: Callable[[], bool]
) -> int:
    """Keep `parallel` trials going, whichever fail. `start` returns a function that polls for a run's exit status."""
    waiting, ended = deque(trials), []
    running: dict[str, Callable[[], int | None]] = {}
    while (waiting or running) and not stop():
        while waiting and len(running) < parallel:
            running[waiting[0].name] = start(waiting[0])
            waiting.popleft()
        time.sleep(0.5)
        for name, poll in list(running.items()):
            if (status := poll()) is not None:
                del running[name]
                ended.append(status)
                how = {0: "is finished", STOPPED_EARLY: "stopped early"}.get(status, f"failed with status {status}")
                print(f"{name} {how} ({len(ended)} of {len(trials)}).", flush=True)
    failures = [status for status in ended if status not in (0, STOPPED_EARLY)]
    return (2 if set(failures) == {2} else 1) if failures else max(ended, default=0)


def axis(text: str) -> list[str]:
    """Split `key=a,b` into the overrides `key=a` and `key=b`, except at commas within brackets or quotes."""
    key, equals, rest = text.partition("=")
    values, depth, quote = [""], 0, ""
    for char in rest:
        if char == "," and not depth and not quote:
            values.append("")
            continue
        values[-1] += char
        if char in "\"'" and quote in ("", char):
            quote = "" if quote else char
        depth += 0 if quote else (char in "[{") - (char in "]}")
    if not equals or not all(map(str.strip, values)):
        raise InputError(f"--grid must be written key=first,second, not {text!r}.")
    return [f"{key.strip()}={value.strip()}" for value in values]
