"""Starting and resuming a run. Nothing in its folder changes until every check has passed."""

import json
import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import run_folder
from distreplay.checkpoint.store import Checkpoint, NoWholeCheckpoint
from distreplay.checks.exclusive import Keeper
from distreplay.checks.preflight import Setup, prepare
from distreplay.config.reader import read_config
from distreplay.config.schema import Config
from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import exists, read_bytes
from distreplay.envs.randomness import GlobalRandom
from distreplay.metrics.loggers import LoggedRun, send_unsent
from distreplay.runtime.backends import opener
from distreplay.runtime.demos import check_demos, lacks_demos
from distreplay.runtime.driver.best_policy import BestPolicy
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.reporting import Callback
from distreplay.runtime.driver.summary import write_summary
from distreplay.runtime.jobs.status import RunStatus
from distreplay.runtime.needs import Needs
from distreplay.runtime.ray.joining import session
from distreplay.runtime.recovery import take_over_finished
from distreplay.runtime.resuming import format_2
from distreplay.runtime.resuming.changes import changes_to_scores, refused_changes
from distreplay.runtime.resuming.new_run import new_run_advice
from distreplay.runtime.resuming.old_scores import score_best_again, with_ale_clipping
from distreplay.runtime.resuming.overrides import read_with_overrides
from distreplay.runtime.resuming.record import read_record
from distreplay.runtime.resuming.refusal import refuse_any
from distreplay.runtime.resuming.sources import paths_of
from distreplay.runtime.resuming.torn_config import restore_config
from distreplay.runtime.running import Start, run
from distreplay.runtime.signals import DONE, StopSignals

log = logging.getLogger(__name__)


def process_start() -> float:
    """Return when this process began, on the monotonic clock."""
    return time.monotonic() - min(max(time.time() - psutil.Process().create_time(), 0), 30)


def check(config: Config, here: bool = True, keeper: Keeper | None = None) -> Needs:
    """Make a new run's checks that need no Ray. With `here` false, this machine's memory and GPUs are left out."""
    setup = _prepare(config, None, keeper)
    if config.demos:
        setup = replace(setup, replay=check_demos(config.demos, setup.replay, setup))
    _warn_if_too_short(config)
    return _needs(setup, here)


def train(
    config: Config,
    name: str = "run",
    resume: bool = False,
    began: float | None = None,
    callbacks: Sequence[Callback] = (),
    same_task: bool = False,
) -> int:
    """Train, and return the exit status. With `resume`, a run that is in the folder goes on under this config."""
    folder = run_folder(config.run.dir or Path("runs", name))
    with StopSignals() as signals, GlobalRandom(None):
        start = Start(began or time.monotonic(), signals, callbacks)
        if resume and folder.holds_run():
            with folder:
                restore_config(folder)
                return _resume(config, folder, start, paths_of(config), same_task)
        if config.run.dir:
            folder.refuse_if_taken()
        config = config.resolved()
        with opener(config) as backends:
            with signals.interruptible():
                needs = check(config, keeper=backends.keeper)
            backend = backends.open(needs)
            with folder if config.run.dir or resume else RunFolder.fresh(folder.path) as folder:
                folder.refuse_if_taken()
                return run(needs, backend, folder, folder.open_checkpoints(), None, start)


def resume(
    run_dir: str | Path, overrides: Sequence[str] = (), began: float | None = None, same_task: bool = False
) -> int:
    """Go on with a run under its stored config and these overrides, and return the exit status."""
    folder = run_folder(run_dir)
    if not folder.holds(folder.checkpoints):
        folder.require_run()
    with StopSignals() as signals, GlobalRandom(None), folder:
        restore_config(folder)
        stored = read_config(Config, folder.config)
        config = read_with_overrides(folder.config, overrides)
        if config.run.dir != stored.run.dir and run_folder(config.run.dir or folder.name).name != folder.name:
            raise InputError(f"run.dir cannot change in a resume. Copy or move {folder.name}, and resume there.")
        keys = tuple(f"{text.partition('=')[0].strip()}." for text in overrides)
        named = [key for key in paths_of(config) if f"{key}.".startswith(keys)]
        return _resume(config, folder, Start(began or time.monotonic(), signals, ()), named, same_task)


def _resume(config: Config, folder: RunFolder, start: Start, named: Collection[str], same_task: bool) -> int:
    """Resume the run in the locked `folder`. `named` are the keys of the files that the user's command names."""
    stored = read_config(Config, folder.config)
    config = config.resolved(stored)
    checkpoints = folder.open_checkpoints()
    with opener(config) as backends:
        keeper = backends.keeper
        with start.signals.interruptible():
            try:
                last = checkpoints.newest()
            except NoWholeCheckpoint as error:
                raise InputError(f"{error}\n{new_run_advice(_prepare(config, folder, keeper), folder)}") from None
            if last and format_2.lacks_config(last):
                config = with_ale_clipping(config)
                stored = with_ale_clipping(stored)
            if last:
                needs = _check_resume(_prepare(config, folder, keeper), stored, last, folder, named, same_task)
            else:
                needs = _check_new_start(check(config, keeper=keeper), stored, folder, same_task)
        if last is None:
            print(f"{folder.name} has no checkpoint yet, so the run starts from its beginning.", flush=True)
        elif _end_if_finished(config, folder, last, start):
            return DONE
        with start.signals.interruptible():
            score_best_again(needs.setup, folder)
        return run(needs, backends.open(needs), folder, checkpoints, last, start)


def _end_if_finished(config: Config, folder: RunFolder, last: Checkpoint, start: Start) -> bool:
    """Return whether the run has nothing left to train, confirm or test. If so, complete what its end left undone."""
    counters = Counters(**last.manifest["ledger"])
    solved = counters.solved(config)
    if not solved and not (counters.finished and counters.progress(config.offline) >= config.run.env_steps):
        return False
    best = BestPolicy(folder, config.run.stop_metric, add_spare=exists(folder.spare_best))
    untested = counters.tests_at_end and best.lacks_test(config.confirm_episodes)
    if best.row and (untested or counters.awaits_verdict(config)) and not config.outside_only:
        print(f"{folder.name} is finished, but its best policy has fresh episodes to play.", flush=True)
        return False
    take_over_finished(last, counters)
    status = RunStatus.SOLVED if solved else RunStatus.FINISHED
    summary = write_summary(folder, config, counters, best, last.replay.stores, status, keep_if_current=True)
    start.end(folder, summary)
    if counters.logged_as:
        axis = "updates" if config.offline else "env_steps"
        send_unsent(config.run.loggers, LoggedRun.of(config, counters.logged_as, folder.name, folder, axis))
    way_on = "Raise run.stop_at, or set it to null," if solved else "Raise run.env_steps"
    print(f"{folder.name} is finished. {way_on} to go on.", flush=True)
    return True


def _check_resume(
    setup: Setup, stored: Config, last: Checkpoint, folder: RunFolder, named: Collection[str], same_task: bool
) -> Needs:
    config = setup.config
    record = read_record(last, stored)
    refuse_any(refused_changes(setup, record, last, folder, named), setup, folder, record.config, same_task)
    if config.demos and lacks_demos(config, last):
        setup = replace(setup, replay=check_demos(config.demos, setup.replay, setup, last.replay))
    ledger = last.manifest["ledger"]
    if not ledger["updates"]:
        _warn_if_too_short(config)
    reached = Counters(**ledger).reached(config)
    if reached and config.eval.episodes != record.config.eval.episodes:  # that verdict is to rest on the new number
        ledger.update(last_score=None, verdict=None, finished=False)
    return _needs(replace(setup, replay=last.replay.with_frame_bytes(setup.replay)))


def _check_new_start(needs: Needs, stored: Config, folder: RunFolder, same_task: bool) -> Needs:
    """Check a run that has no checkpoint. It starts again, but keeps any best policy."""
    if progress := _progress_in_summary(folder):
        raise InputError(
            f"{folder.name} holds the results of {progress:,} steps, but no checkpoint to go on from. Starting again "
            f"would overwrite them.\n{new_run_advice(needs.setup, folder)}"
        )
    if folder.best.exists() or folder.spare_best.exists():
        refuse_any(changes_to_scores(needs.setup, stored), needs.setup, folder, stored, same_task)
    return needs


def _prepare(config: Config, resumed: RunFolder | None, keeper: Keeper | None) -> Setup:
    with GlobalRandom(config.run.seed):
        return prepare(config, resumed, keeper)


def _needs(setup: Setup, here: bool = True) -> Needs:
    needs = Needs(setup)
    if here and setup.config.runtime.address is None and not ((ray := session()) and len(ray.nodes()) > 1):
        needs.check_this_machine()
    return needs


def _warn_if_too_short(config: Config) -> None:
    """Such a run is allowed, as it tries a config out or only collects, and a resume can learn from its steps."""
    if not config.offline and config.replay.min_size >= config.run.env_steps:
        log.warning("run.env_steps is within replay.min_size=%d, so the agent will not learn.", config.replay.min_size)


def _progress_in_summary(folder: RunFolder) -> int:
    """Return the steps or updates with which the run last ended, unless it failed."""
    try:
        summary = json.loads(read_bytes(folder.summary))
        return 0 if summary["status"] == RunStatus.FAILED else max(summary["env_steps"], summary["updates"])
    except (CorruptError, ValueError, KeyError, TypeError):
        return 0
