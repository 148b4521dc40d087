"""Many runs of one config, over seeds and a grid. Each is `train --resume`, so a sweep can simply be run again."""

import contextlib
import hashlib
import itertools
import logging
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from distreplay.checkpoint.lock import FolderLock
from distreplay.checkpoint.mirrored import readable, run_folder
from distreplay.checkpoint.policies import read_test
from distreplay.checks.critic_only import as_settled_by
from distreplay.config.own_files import data_paths
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError
from distreplay.core.files import cache_folder, is_uri, make_folder
from distreplay.core.intervals import in_words
from distreplay.envs.action_mask import DEFAULT_KEY
from distreplay.metrics.curves import experiment
from distreplay.runtime.jobs.dashboard import Jobs
from distreplay.runtime.jobs.submit import HEAD_RUNS, submit
from distreplay.runtime.jobs.survivors import Survivors
from distreplay.runtime.signals import CTRL_C, STOPPED_EARLY, StopSignals

MAX_TRIALS = 1000
POLL_SECONDS = 0.5
REFUSED = 2  # the exit status for bad input, and for a folder that is in use
MAY_CHANGE = (
    "runtime.",
    "learner.device",
    "learner.threads",
    "workers.threads",
    "workers.hang_seconds",
    "workers.start_seconds",
    "eval.workers",
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    name: str  # its folder within the sweep's
    command: list[str]  # the arguments of `distreplay` that start or resume it
    config: Config

    @property
    def location(self) -> str:
        return str(self.config.run.dir)


Poll = Callable[[], int | None]  # returns a run's exit status, once it has one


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


@contextlib.contextmanager
def alone_in(out: str, local: bool = True) -> Iterator[None]:
    """Keep other sweeps and searches out of a folder. If it is not `local`, that holds only on this machine."""
    stand_in = cache_folder() / "sweeps" / hashlib.sha256(out.rstrip("/").encode()).hexdigest()[:16]
    folder = make_folder(Path(out).expanduser() if local else stand_in)
    try:
        lock = FolderLock(folder, out)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with contextlib.closing(lock):
        lock.record_holder()
        yield


def refuse_other_runs(trials: Sequence[Trial]) -> None:
    """Refuse a trial whose folder holds a run with other settings, which would be mistaken for its result."""
    for trial in trials:
        location = trial.location
        run = run_folder(location)
        if not run.holds(run.config):
            continue
        with readable(location, ("config.yaml",)) as folder:
            try:
                earlier = read_config(Config, folder.config)
            except InputError as error:  # that run will fail by itself, and the others need not
                log.warning("The config of %s cannot be used. %s", location, error)
                continue
        moved = data_paths(earlier) if earlier.runtime.address else {}  # a job has copies, in a folder of its own
        before, now = settings_of(earlier), settings_of(as_started(trial.config, earlier))
        refuse_changes(f"{location} holds a run", before, now, (*MAY_CHANGE, *moved))


def as_started(config: Config, earlier: Config) -> Config:
    """Return `config` as a run of it would store it, with what the `earlier` run found in the env where it is unset."""
    config = config.resolved(earlier)
    if config.env.action_mask is None and earlier.env.action_mask == DEFAULT_KEY:
        config = config.with_settings(env={"action_mask": DEFAULT_KEY})
    if config.agent.images is None:
        config = config.with_settings(agent={"images": earlier.agent.images})
    config = config.model_copy(update={"agent": config.agent.with_architectures(earlier.agent.architectures)})
    config = as_settled_by(earlier, config)
    if config.reward and earlier.reward and config.reward.image is None:
        config = config.with_settings(reward={"image": earlier.reward.image})
    return config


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


def run_here(trials: Sequence[Trial], logs: Path, parallel: int, survivors: Survivors | None = None) -> int:
    """Run the trials as processes of this machine, and return the exit status. On a stop signal, every run saves."""
    running: list[subprocess.Popen] = []

    def begin(trial: Trial) -> Poll:
        if survivors:
            refuse_other_runs([trial])  # another sweep may have used its folder since this one began
        running.append(start(trial, logs))
        return running[-1].poll

    def is_held(trial: Trial) -> bool:
        return survivors is not None and survivors.holds(trial.location)

    with StopSignals() as signals:
        try:
            status = _run(trials, {}, begin, is_held, parallel, lambda: signals.received is not None)
        finally:
            stop(running)
        if signals.received is not None and survivors:
            survivors.stop(trial.location for trial in trials)
    if signals.received is not None:
        return interrupted(signals.received)
    _print_tests(trials)
    return status


def _print_tests(trials: Sequence[Trial]) -> None:
    """Give the test of each run that is in a folder. Those in a bucket would have to be downloaded."""
    for trial in trials:
        if not is_uri(trial.location) and (test := read_test(run_folder(trial.location))):
            print(f"{trial.name}: {in_words(test)}, on {test['episodes']:,} fresh episodes", flush=True)


def start(trial: Trial, logs: Path) -> subprocess.Popen:
    path = logs / f"{trial.name}.log"
    make_folder(path.parent)
    with path.open("a") as file:
        line = [sys.executable, "-m", "distreplay", *trial.command]
        process = subprocess.Popen(line, stdout=file, stderr=file, start_new_session=True)
    print(f"Started {trial.name}; its log is {path}.", flush=True)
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
    survivors = Survivors()

    def watch(trial: Trial, job: str) -> Poll:
        print(f"{trial.name} is the job {job}.", flush=True)
        return lambda: jobs.state(job).exit_status

    def begin(trial: Trial) -> Poll:
        if is_uri(trial.location):
            refuse_other_runs([trial])
        return watch(trial, submit(jobs, trial.config, trial.name, resume=True))

    def is_held(trial: Trial) -> bool:
        return is_uri(trial.location) and survivors.holds(trial.location)  # a folder is the cluster's

    going = {
        trial.name: watch(trial, state.job)
        for trial in trials
        for state in live
        if state.run_dir in (trial.location, f"{HEAD_RUNS}/{trial.location}")
    }
    with contextlib.suppress(KeyboardInterrupt):
        return _run(trials, going, begin, is_held, parallel, lambda: False)
    print("\nThe runs that have started go on. Run the same command for the rest.")
    return CTRL_C


def _run(
    trials: Sequence[Trial],
    going: dict[str, Poll],
    begin: Callable[[Trial], Poll],
    is_held: Callable[[Trial], bool],
    parallel: int,
    stopped: Callable[[], bool],
) -> int:
    """Keep `parallel` trials going, whichever fail, and return the exit status.

    Those that are `going` already count toward that, and so do those that another process holds. Such a one is begun
    once it is free, which finishes it or finds it finished.
    """
    by_name = {trial.name: trial for trial in trials}
    running = dict(going)
    waiting = deque[Trial]()
    held: list[Trial] = []
    ended = []

    def note_if_held(trial: Trial) -> bool:
        if is_held(trial):
            print(f"{trial.name} is still going in another process, and is waited for.", flush=True)
            held.append(trial)
        return trial in held

    waiting.extend(trial for trial in trials if trial.name not in running and not note_if_held(trial))
    while (waiting or running or held) and not stopped():
        for trial in [trial for trial in held if not is_held(trial)]:
            held.remove(trial)
            waiting.appendleft(trial)
        while waiting and len(running) + len(held) < parallel:
            trial = waiting.popleft()
            if not note_if_held(trial):
                running[trial.name] = begin(trial)
        time.sleep(POLL_SECONDS)
        for name, poll in list(running.items()):
            status = poll()
            if status is None:
                continue
            del running[name]
            if status != REFUSED or not note_if_held(by_name[name]):
                ended.append(status)
                how = {0: "is finished", STOPPED_EARLY: "stopped early"}.get(status, f"failed with status {status}")
                print(f"{name} {how} ({len(ended)} of {len(trials)}).", flush=True)
    failures = [status for status in ended if status not in (0, STOPPED_EARLY)]
    if failures:
        return REFUSED if set(failures) == {REFUSED} else 1
    return max(ended, default=0)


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
