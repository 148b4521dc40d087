"""What a run does about an earlier start that ended badly, and what it leaves for the next after a NaN."""

import contextlib
import copy
import logging

from distreplay.checkpoint.doubts import copy_later_steps_aside, move_unusable_aside
from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.config.schema import Config
from distreplay.core.errors import Unreadable
from distreplay.core.files import move_aside
from distreplay.replay.io.loading import SavedReplay
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.resuming import format_2

log = logging.getLogger(__name__)


def take_over(folder: RunFolder, checkpoints: Checkpoints, last: Checkpoint | None, counters: Counters) -> bool:
    """Set aside what is in doubt, and bring the counters of `last` up to the journal.

    Returns whether anything was in doubt, so that the run should save at once.
    """
    stray = move_unusable_aside(folder, checkpoints, last)
    counters.set_aside += stray
    if last is None:
        return False
    if last.diverged:
        later = SavedReplay(last.folder)
        later.follow_journal()
        checkpoints.segments.copy_aside(later.damaged)
        counters.set_aside += copy_later_steps_aside(folder, last, later)
        with_later = copy.deepcopy(counters)
        _catch_up(with_later, later)
        counters.count_taken(with_later)
    _catch_up(counters, last.replay)
    absurd = format_2.set_absurd_aside(last)
    return bool(stray or absurd or checkpoints.passed_over or last.replay.damaged or last.diverged)


def take_over_finished(last: Checkpoint, counters: Counters) -> None:
    """Count the journal's steps, for a run that has nothing left to train."""
    _catch_up(counters, last.replay)


def _catch_up(counters: Counters, replay: SavedReplay) -> None:
    for notes in replay.notes:
        counters.catch_up(notes)
    counters.balance(replay.added, replay.lost_past_head)


def step_back(folder: RunFolder, checkpoints: Checkpoints, config: Config) -> None:
    """Have the next resume start from before a divergence, and say what it will do.

    That is the last full checkpoint. But if that would be the run's beginning, or would drop steps that outside actors
    cannot take again, all steps stay and only the learner's newest state is set aside.
    """
    with contextlib.suppress(OSError, Unreadable):
        names = checkpoints.names()
        full = checkpoints.newest_full()
        if full and not full.is_opening and not config.ingest:
            marker = checkpoints.mark_diverged(full)
            log.warning(
                "A resume goes back to checkpoint %s, and sets later steps aside. To keep them, delete %s.",
                full,
                folder.name_of(marker),
            )
            return
        recent = [name for name in names if name.recent and (full is None or name > full)]
        if len(recent) > 1:
            moved = move_aside(checkpoints.folder / names[recent[-1]], folder.aside)
            log.warning("The learner's newest state may have begun to diverge, and is kept as %s.", moved)
        if full:
            log.warning(
                "A resume keeps all steps. To go back to checkpoint %s and set later ones aside, create the file %s.",
                full,
                folder.name_of(checkpoints.marker(full)),
            )
