"""Starting and resuming a run. Nothing in its folder changes until every check has passed."""

import filecmp
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from distreplay.agents.settings import EARLIER_STRUCTURE
from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import run_folder
from distreplay.checkpoint.store import Checkpoint
from distreplay.config.reader import read_config
from distreplay.config.schema import Config
from distreplay.envs.randomness import GlobalRandom
from distreplay.errors import InputError
from distreplay.runtime.backends import opener
from distreplay.runtime.checks.needs import Needs
from distreplay.runtime.checks.preflight import Setup, prepare
from distreplay.runtime.demos import check_demos, lacks_demos
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.reporting import Callback
from distreplay.runtime.driver.summary import write_summary
from distreplay.runtime.jobs.status import RunStatus
from distreplay.runtime.ray.joining import session
from distreplay.runtime.running import Start, run
from distreplay.runtime.signals import DONE, StopSignals

log = logging.getLogger(__name__)


def process_start() -> float:
    """Return when this process began, on the monotonic clock."""
    return time.monotonic() - min(max(time.time() - psutil.Process().create_time(), 0), 30)


def check(config: Config, last: Checkpoint | None = None, folder: RunFolder | None = None, here: bool = True) -> Needs:
    """Make all the checks that need no Ray. With `here` false, this machine's memory and GPUs are not checked."""
    with GlobalRandom(config.run.seed):
        setup = prepare(config, folder if last else None)
    if last:
        _check_resume(setup, last)
        setup = replace(setup, replay=last.replay.with_frame_bytes(setup.replay))
    if last and folder:
        for section, copy in ((config.prior, folder.prior), (config.reward, folder.reward)):
            if section and copy.is_file() and section.path.is_file() and not filecmp.cmp(section.path, copy, False):
                log.warning("%s is not what the run began with. It goes on with its own copy, %s.", section.path, copy)
    if config.demos and lacks_demos(config, last):
        check_demos(config.demos, setup.replay, last.replay if last else None, setup.agent.action.mask)
    if not config.offline and config.replay.min_size >= config.run.env_steps:
        log.warning("run.env_steps is within replay.min_size=%d, so the agent will not learn.", config.replay.min_size)
    needs = Needs(setup)
    if here and config.runtime.address is None and not ((ray := session()) and len(ray.nodes()) > 1):
        needs.check_this_machine()
    return needs


def train(
    config: Config,
    name: str = "run",
    resume: bool = False,
    began: float | None = None,
    callbacks: Sequence[Callback] = (),
) -> int:
    """Train, and return the exit status. With `resume`, a run that is in the folder goes on under this config."""
    folder = run_folder(config.run.dir or Path("runs", name))
    with StopSignals() as signals, GlobalRandom(None):
        start = Start(began or time.monotonic(), signals, callbacks)
        if resume and folder.holds_run():
            folder.require_run()
            with folder:
                return _resume(config, read_config(Config, folder.config), folder, start)
        if config.run.dir:
            folder.refuse_if_taken()
        with opener(config) as open_backend:
            with signals.interruptible():
                needs = check(config.resolved())
            backend = open_backend(needs)
            with folder if config.run.dir or resume else RunFolder.fresh(folder.path) as folder:
                folder.refuse_if_taken()
                return run(needs, backend, folder, folder.open_checkpoints(), None, start)


def resume(run_dir: str | Path, overrides: Sequence[str] = (), began: float | None = None) -> int:
    folder = run_folder(run_dir)
    folder.require_run()
    with StopSignals() as signals, GlobalRandom(None), folder:
        earlier, config = (read_config(Config, folder.config, given) for given in ((), overrides))
        if config.run.dir != earlier.run.dir and run_folder(config.run.dir or folder.name).name != folder.name:
            raise InputError(f"run.dir cannot change in a resume. Copy or move {folder.name}, and resume there.")
        return _resume(config, earlier, folder, Start(began or time.monotonic(), signals, ()))


def _resume(config: Config, earlier: Config, folder: RunFolder, start: Start) -> int:
    """Resume the run in `folder`, whose config was `earlier`."""
    config, checkpoints = config.resolved(earlier), folder.open_checkpoints()
    with start.signals.interruptible():
        last = checkpoints.newest()
        needs = check(config, last, folder)
    if last is None:
        _refuse_if_checkpoints_were_removed(folder)
        print(f"{folder.name} has no checkpoint yet, so the run starts from its beginning.", flush=True)
    else:
        counters = Counters(**last.manifest["ledger"])
        solved = counters.reached(config.run.stop_metric, config.run.stop_at)
        if solved or (counters.finished and counters.progress(config.offline) >= config.run.env_steps):
            status = RunStatus.SOLVED if solved else RunStatus.FINISHED
            start.end(folder, write_summary(folder, config, counters, last, status, keep_if_current=True))
            way_on = "Raise run.stop_at, or set it to null," if solved else "Raise run.env_steps"
            print(f"{folder.name} is finished. {way_on} to go on.", flush=True)
            return DONE
        if changes := needs.setup.config.env.changes_from(earlier.env):
            log.warning(
                "%s. The replay keeps the old steps, taken with the old settings, and the curves and the best policy "
                "go on from their scores. To keep the two apart, train in another run.dir.",
                "; ".join(changes),
            )
        if config.demos and last.manifest["demos"] and earlier.demos and config.demos.path != earlier.demos.path:
            log.warning("demos.path is not read: the run keeps the demonstrations that it has stored.")
    with opener(config) as open_backend:
        return run(needs, open_backend(needs), folder, checkpoints, last, start)


def _refuse_if_checkpoints_were_removed(folder: RunFolder) -> None:
    try:
        summary = json.loads(folder.summary.read_bytes())
        progress = summary["status"] != RunStatus.FAILED and max(summary["env_steps"], summary["updates"])
    except (OSError, ValueError, KeyError, TypeError):
        return
    if progress:
        raise InputError(
            f"{folder.name} holds the results of {progress:,} steps, but no checkpoint to go on from. Starting again "
            "would overwrite them: choose another run.dir, or remove the folder."
        )


def _check_resume(setup: Setup, last: Checkpoint) -> None:
    saved, demos = last.manifest["identity"], setup.config.demos
    saved = {f"agent.{name}": value for name, value in EARLIER_STRUCTURE.items()} | saved
    for name, value in setup.identity().items():
        if name in saved and saved[name] != value:
            raise InputError(
                f"A resume cannot change {name}: {last.folder} has {saved[name]}, and the config gives {value}. "
                "Undo that, or train in another run.dir."
            )
    if demos and last.manifest["demos"] and last.manifest["demos"]["kept"] != (demos.share > 0):
        raise InputError("A resume cannot change demos.share to 0 or from it: the demonstrations are stored already.")
    last.replay.check(setup.replay.spec, setup.replay.hindsight, setup.replay.capacity)
