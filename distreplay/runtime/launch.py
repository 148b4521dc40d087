"""Starting and resuming a run. Nothing in its folder changes until every check has passed."""

import contextlib
import filecmp
import json
import logging
import secrets
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import yaml

from distreplay.agents.prior.file import write_prior
from distreplay.agents.settings import EARLIER_STRUCTURE
from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.mirrored import run_folder
from distreplay.checkpoint.store import DIVERGED, Checkpoint, Checkpoints
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.errors import Diverged, InputError
from distreplay.files import replace_file
from distreplay.metrics.events import Events
from distreplay.metrics.loggers import LoggedRun, Logger
from distreplay.metrics.progress import Progress, duration
from distreplay.replay.io.loading import SavedReplay
from distreplay.rewards.model import write_model
from distreplay.runtime.backends import Backend, opener
from distreplay.runtime.checks.needs import Needs
from distreplay.runtime.checks.preflight import Setup, prepare
from distreplay.runtime.demos import check_demos, lacks_demos
from distreplay.runtime.driver.actor_pool import ActorPool
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.coordinator import Coordinator
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.reporting import Callback, Reporter
from distreplay.runtime.driver.summary import write_summary
from distreplay.runtime.jobs.status import RunStatus, record_status
from distreplay.runtime.ray.joining import in_job, session
from distreplay.runtime.signals import CTRL_C, DONE, STOPPED_EARLY, StopSignals

if TYPE_CHECKING:
    from distreplay.runtime.ingest.server import IngestServer

ENDINGS = {RunStatus.SOLVED: "Reached run.stop_at", RunStatus.FINISHED: "Finished", RunStatus.STOPPED: "Stopped"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Start:
    began: float
    signals: StopSignals
    callbacks: Sequence[Callback]

    def end(self, folder: RunFolder, summary: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback({"event": "end", "run_dir": folder.name, **summary})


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
        start = _Start(began or time.monotonic(), signals, callbacks)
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
                return _run(needs, backend, folder, Checkpoints(folder.checkpoints, folder), None, start)


def resume(run_dir: str | Path, overrides: Sequence[str] = (), began: float | None = None) -> int:
    folder = run_folder(run_dir)
    folder.require_run()
    with StopSignals() as signals, GlobalRandom(None), folder:
        earlier, config = (read_config(Config, folder.config, given) for given in ((), overrides))
        if config.run.dir != earlier.run.dir and run_folder(config.run.dir or folder.name).name != folder.name:
            raise InputError(f"run.dir cannot change in a resume. Copy or move {folder.name}, and resume there.")
        return _resume(config, earlier, folder, _Start(began or time.monotonic(), signals, ()))


def _resume(config: Config, earlier: Config, folder: RunFolder, start: _Start) -> int:
    """Resume the run in `folder`, whose config was `earlier`."""
    config, checkpoints = config.resolved(earlier), Checkpoints(folder.checkpoints, folder)
    with start.signals.interruptible():
        last = checkpoints.newest()
        needs = check(config, last, folder)
    if last is None:
        _refuse_if_checkpoints_were_removed(folder)
        print(f"{folder.name} has no checkpoint yet, so the run starts from its beginning.", flush=True)
    else:
        counters, run = Counters(**last.manifest["ledger"]), config.run
        solved = counters.reached(run.stop_metric, run.stop_at)
        if solved or (counters.finished and counters.progress(config.offline) >= run.env_steps):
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
        return _run(needs, open_backend(needs), folder, checkpoints, last, start)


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


def _catch_up(counters: Counters, replay: SavedReplay) -> None:
    """Bring a checkpoint's counters up to the steps that the journal has had since."""
    for notes in replay.notes:
        counters.catch_up(notes)
    counters.balance(replay.added, replay.lost_past_head)


def _leave_out_newest_steps(checkpointer: Checkpointer, config: Config) -> None:
    """Keep a resume from the journal's steps since the last checkpoint, as they may be why the run diverged."""
    if not (checkpointer.journal and (last := checkpointer.restorer.last)):
        return
    if config.ingest:  # outside actors have been told that their steps are safe, and cannot take them again
        marker = last.folder / DIVERGED
        log.warning("A resume keeps the steps since the last checkpoint. If they are the cause, create %s.", marker)
    else:
        with contextlib.suppress(OSError):
            marker = last.mark_diverged()
            log.warning("A resume leaves out the steps since the last checkpoint, unless you delete %s.", marker)


def _run(
    needs: Needs,
    backend: Backend,
    folder: RunFolder,
    checkpoints: Checkpoints,
    last: Checkpoint | None,
    start: _Start,
) -> int:
    if not needs.setup.config.ingest:
        return _run_with(needs, backend, folder, checkpoints, last, start, None)
    from distreplay.runtime.ingest.opening import make_server

    with start.signals.interruptible():
        server = make_server(needs.setup, folder)
    with contextlib.closing(server):
        return _run_with(needs, backend, folder, checkpoints, last, start, server)


def _loggers(config: Config, folder: RunFolder, counters: Counters) -> list[Logger]:
    if not config.run.loggers:
        return []
    counters.logged_as = counters.logged_as or secrets.token_hex(8)
    name, axis = "/".join(folder.name.split("/")[-2:]), "updates" if config.offline else "env_steps"
    run = LoggedRun(counters.logged_as, name, folder.path, yaml.safe_load(dump(config)), axis)
    return [Logger(service, run) for service in dict.fromkeys(config.run.loggers)]


def _run_with(
    needs: Needs,
    backend: Backend,
    folder: RunFolder,
    checkpoints: Checkpoints,
    last: Checkpoint | None,
    start: _Start,
    server: "IngestServer | None",
) -> int:
    setup, progress, signals = needs.setup, Progress(), start.signals
    config = setup.config
    counters = Counters(**last.manifest["ledger"]) if last else Counters()
    saved_at = counters.progress(config.offline)
    if last:
        _catch_up(counters, last.replay)
    if config.runtime.mode == "serial":  # for goal functions and agents; Ray may pick its ports with `random`
        seed_globals(config.run.seed + counters.env_steps)
    folder.record_holder()
    replace_file(folder.config, dump(config.with_settings(run={"dir": folder.name})).encode())
    if setup.agent.prior and last is None:
        write_prior(folder.prior, setup.agent.prior)
    if setup.reward and last is None:
        write_model(folder.reward, setup.reward.model)
    if last:
        journal = " and the journal" if any(last.replay.notes) else ""
        at = counters.progress(config.offline)
        progress.say(f"Resuming from checkpoint {last.folder.name}{journal}, at step {at:,}.")
    else:
        folder.best.unlink(missing_ok=True)
    program = Path(sys.executable).with_name("tensorboard")
    record_status(RunStatus.RUNNING)
    progress.say(f"Run folder: {folder.name}")
    progress.say(
        f"Watch it: {shlex.join([str(program) if program.exists() else program.name, '--logdir', folder.name])}"
    )

    loggers = _loggers(config, folder, counters)
    events = Events(folder.path, saved_at if last else None, loggers)
    if backend.lack:
        progress.say(f"{backend.lack} It waits for what is missing, and trains with the workers that there are.")
    pool = ActorPool(needs, backend, counters, folder.actors)
    checkpointer = Checkpointer(setup, pool, counters, folder, checkpoints, last)
    status, diverged, outside = RunStatus.FAILED, False, None
    try:
        if server:
            from distreplay.runtime.driver.outside_actors import OutsideActors

            outside = OutsideActors(setup, server, checkpointer, counters)
            progress.say(f"Outside actors connect to {server.url}, with the token in {server.token.place}.")
        reporter = Reporter(config, counters, events, progress, start.callbacks, start.began)
        evals = EvalQueue(setup, folder, counters, reporter.scored)
        done = Coordinator(
            needs, pool, checkpointer, evals, reporter, counters, lambda: bool(signals.received), outside
        ).run()
        solved = counters.reached(config.run.stop_metric, config.run.stop_at)
        status = RunStatus.SOLVED if solved else RunStatus.FINISHED if done else RunStatus.STOPPED
    except KeyboardInterrupt:
        status = RunStatus.STOPPED
        raise
    except Diverged:
        diverged = True
        raise
    finally:
        progress.close()
        checkpointer.close()
        if outside:
            outside.close()
        pool.close()
        checkpointer.disk.close()
        if diverged:
            _leave_out_newest_steps(checkpointer, config)
        events.flush()
        with contextlib.suppress(OSError) if status is RunStatus.FAILED else contextlib.nullcontext():
            summary = write_summary(folder, config, counters, checkpointer.restorer.last, status)
        record_status(status)
        for logger in loggers:
            logger.close(status is RunStatus.FAILED)
    start.end(folder, summary)
    counts = f"{counters.env_steps:,} steps and {counters.updates:,} updates in {duration(counters.seconds)}"
    if done:
        progress.say(f"{ENDINGS[status]} after {counts}.")
        return DONE
    way_on = "submit CONFIG --resume run.dir=" if in_job() else "resume "
    progress.say(f"{ENDINGS[status]} after {counts}. Go on with: distreplay {way_on}{shlex.quote(folder.name)}")
    return CTRL_C if signals.received == signal.SIGINT else STOPPED_EARLY
