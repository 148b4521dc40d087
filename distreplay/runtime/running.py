"""Running a run that has passed its checks: from marking its folder to writing its summary."""

import contextlib
import logging
import secrets
import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distreplay.agents.prior.file import write_prior
from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config
from distreplay.core.errors import Diverged
from distreplay.core.files import replace_file
from distreplay.core.intervals import in_words
from distreplay.envs.randomness import seed_globals
from distreplay.metrics.events import Events
from distreplay.metrics.loggers import LoggedRun, Logger
from distreplay.metrics.progress import Progress, duration
from distreplay.rewards.model import write_model
from distreplay.runtime.backends import Backend
from distreplay.runtime.driver.actor_pool import ActorPool
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.coordinator import Coordinator
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.reporting import Callback, Reporter
from distreplay.runtime.driver.score_book import ScoreBook
from distreplay.runtime.driver.summary import write_summary
from distreplay.runtime.jobs.status import RunStatus, record_status
from distreplay.runtime.needs import Needs
from distreplay.runtime.ray.joining import in_job
from distreplay.runtime.recovery import step_back, take_over
from distreplay.runtime.resuming.record import is_outdated, read_record
from distreplay.runtime.signals import CTRL_C, DONE, STOPPED_EARLY, StopSignals

if TYPE_CHECKING:
    from distreplay.runtime.ingest.site import Site

ENDINGS = {RunStatus.SOLVED: "Reached run.stop_at", RunStatus.FINISHED: "Finished", RunStatus.STOPPED: "Stopped"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    began: float
    signals: StopSignals
    callbacks: Sequence[Callback]

    def end(self, folder: RunFolder, summary: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback({"event": "end", "run_dir": folder.name, **summary})


def run(
    needs: Needs,
    backend: Backend,
    folder: RunFolder,
    checkpoints: Checkpoints,
    last: Checkpoint | None,
    start: Start,
) -> int:
    """Train in the locked `folder`, from `last` if there is one. Returns the exit status."""
    counters = Counters(**last.manifest["ledger"]) if last else Counters()
    _identify(folder, counters, last)
    site = None
    if settings := needs.setup.config.ingest:
        from distreplay.runtime.ingest.site import find_site

        site = find_site(settings, folder)
    return _run_with(needs, backend, folder, checkpoints, last, counters, start, site)


def _identify(folder: RunFolder, counters: Counters, last: Checkpoint | None) -> None:
    """Mark the folder with the run's id: that of its checkpoint, that of an earlier start, or a new one."""
    if counters.run_id is None:
        started_before = folder.config.exists()
        stored = folder.stored_id() if started_before else None
        counters.run_id = stored or secrets.token_hex(8)
        counters.began_without_id = last is not None or (started_before and stored is None)
    folder.begin(counters.run_id, counters.began_without_id)


def _loggers(config: Config, folder: RunFolder, counters: Counters) -> list[Logger]:
    if not config.run.loggers:
        return []
    counters.logged_as = counters.logged_as or folder.id
    axis = "updates" if config.offline else "env_steps"
    run = LoggedRun.of(config, counters.logged_as, folder.name, folder, axis)
    return [Logger(service, run) for service in dict.fromkeys(config.run.loggers)]


def _run_with(
    needs: Needs,
    backend: Backend,
    folder: RunFolder,
    checkpoints: Checkpoints,
    last: Checkpoint | None,
    counters: Counters,
    start: Start,
    site: "Site | None",
) -> int:
    setup, progress, signals = needs.setup, Progress(), start.signals
    config = setup.config
    saved_at = counters.progress(config.offline)
    in_doubt = take_over(folder, checkpoints, last, counters)
    # A NaN leads back to the last full checkpoint, whose record must then allow these settings.
    outdated = last is not None and is_outdated(read_record(last, read_config(Config, folder.config)), config)
    book = ScoreBook(setup, folder, counters)
    if config.runtime.mode == "serial":  # for goal functions and agents; Ray may pick its ports with `random`
        seed_globals(config.run.seed + counters.env_steps)
    replace_file(folder.config, dump(config.with_settings(run={"dir": folder.name})).encode())
    if setup.agent.prior and last is None:
        write_prior(folder.prior, setup.agent.prior)
    if setup.reward and last is None:
        write_model(folder.reward, setup.reward.model)
    if last:
        journal = " and the journal" if any(last.replay.notes) else ""
        at = counters.progress(config.offline)
        progress.say(f"Resuming from checkpoint {last.folder.name}{journal}, at step {at:,}.")
    folder.hold_files()
    program = Path(sys.executable).with_name("tensorboard")
    record_status(RunStatus.RUNNING)
    progress.say(f"Run folder: {folder.name}")
    progress.say(
        f"Watch it: {shlex.join([str(program) if program.exists() else program.name, '--logdir', folder.name])}"
    )

    loggers = _loggers(config, folder, counters)
    events = Events(folder, max(saved_at, counters.progress(config.offline) - 1) if last else None, loggers)
    if backend.lack:
        progress.say(f"{backend.lack} It waits for what is missing, and trains with the workers that there are.")
    pool = ActorPool(needs, backend, counters, folder.within("actors.json"))
    checkpointer = Checkpointer(setup, pool, counters, folder, checkpoints, last, save_at_once=in_doubt or outdated)
    status = RunStatus.FAILED
    diverged = False
    try:
        reporter = Reporter(config, counters, events, progress, start.callbacks, start.began)
        evals = EvalQueue(setup, book, counters, reporter, pool.frozen)
        outside = None
        if site:
            from distreplay.runtime.driver.outside_actors import OutsideActors

            outside = OutsideActors(
                setup,
                site=site,
                folder=folder,
                pool=pool,
                checkpointer=checkpointer,
                counters=counters,
                evals=evals,
                say=progress.say,
            )
        done = Coordinator(
            needs, pool, checkpointer, evals, reporter, counters, lambda: bool(signals.received), outside
        ).run()
        status = RunStatus.STOPPED if not done else RunStatus.SOLVED if counters.solved(config) else RunStatus.FINISHED
    except KeyboardInterrupt:
        status = RunStatus.STOPPED
        raise
    except Diverged:
        diverged = True
        raise
    finally:
        progress.close()
        checkpointer.close()
        pool.close()
        checkpointer.disk.close()
        if diverged:
            step_back(folder, checkpoints, config)
            progress.say(f"Go on with: {_resume_command(folder)}")
        events.flush()
        with contextlib.suppress(OSError) if status is RunStatus.FAILED else contextlib.nullcontext():
            summary = write_summary(folder, config, counters, book.best, checkpointer.stores, status)
        record_status(status)
        for logger in loggers:
            logger.close(status is RunStatus.FAILED)
    start.end(folder, summary)
    counts = f"{counters.env_steps:,} steps and {counters.updates:,} updates in {duration(counters.seconds)}"
    ending = f"{ENDINGS[status]} after {counts}."
    if test := book.best.test:
        ending += f" On {test['episodes']:,} fresh episodes, the best policy has {in_words(test)}."
    elif book.best.row:
        progress.say(summary["test_note"])
    if done:
        progress.say(ending)
        return DONE
    progress.say(f"{ending} Go on with: {_resume_command(folder)}")
    return CTRL_C if signals.received == signal.SIGINT else STOPPED_EARLY


def _resume_command(folder: RunFolder) -> str:
    command = "submit CONFIG --resume run.dir=" if in_job() else "resume "
    return f"distreplay {command}{shlex.quote(folder.name)}"
