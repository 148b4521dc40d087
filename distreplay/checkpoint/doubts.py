"""Moving aside what a resume is in doubt of, before any save could delete it."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint, Checkpoints
from distreplay.core.files import exists, make_synced_folder, move_aside, read_bytes, sync_folder, write_data
from distreplay.replay.io.loading import SavedReplay, steps_added
from distreplay.replay.io.saving import DATA_FOLDERS, write_replay_manifest
from distreplay.replay.journal.folder import names_of
from distreplay.replay.journal.segment import Entry, SegmentName, overlay, stop_of

NAMES_SHOWN = 3

log = logging.getLogger(__name__)


def move_unusable_aside(folder: RunFolder, checkpoints: Checkpoints, last: Checkpoint | None) -> int:
    """Keep the checkpoints that were passed over, damaged segments, and those that no checkpoint leads to.

    Returns the steps in the last of these.
    """
    moved = [move_aside(checkpoints.folder / name, folder.aside) for name in checkpoints.passed_over]
    if moved:
        log.warning("The checkpoints that are not used are kept as %s.", _some(moved))
    if copies := checkpoints.segments.copy_aside(last.replay.damaged if last else ()):
        log.warning("The damaged files are kept as %s.", _some(copies))
    strays = checkpoints.segments.move_strays_aside(checkpoints.entries())
    if steps := _steps_in(strays):
        log.warning("No checkpoint leads to the %s steps in %s, so they are set aside.", f"{steps:,}", _some(strays))
    return steps


def copy_later_steps_aside(folder: RunFolder, last: Checkpoint, later: SavedReplay) -> int:
    """Keep the steps that came after a checkpoint as a saved buffer, and return how many they are.

    `later` is the checkpoint's replay with the journal since.
    """
    entries = [_since(old, new) for old, new in zip(last.replay.stores, later.stores, strict=True)]
    steps = sum(entry["size"] for entry in entries)
    if not steps:
        return 0
    target = folder.aside / f"steps-{last.replay.added}-to-{later.added}-after-{last.folder.name}"
    if not exists(target):  # a resume that was cut short may have written it
        make_synced_folder(folder.aside)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.aside) as scratch:
            _write_buffer(Path(scratch, "buffer"), later, entries)
            Path(scratch, "buffer").rename(target)
        sync_folder(folder.aside)
    log.warning(
        "The run diverged, so the %s steps since checkpoint %s are set aside, as a saved buffer in %s.",
        f"{steps:,}",
        last.folder.name,
        target,
    )
    return steps


def _since(old: Entry, new: Entry) -> Entry:
    """Describe a shard that holds only the rows that `new` has past the head of `old`."""
    tail = max(old["head"], new["tail"])
    chunks = [segment for segment in new["chunks"] if stop_of(segment) > tail]
    size = min(steps_added(new) - steps_added(old), new["size"])
    return {**new, "tail": tail, "size": size, "evicted": 0, "chunks": chunks, "priorities": {}, "log": None}


def _write_buffer(folder: Path, source: SavedReplay, entries: list[Entry]) -> None:
    data = folder / DATA_FOLDERS[0]
    make_synced_folder(data)
    for name in names_of(entries):
        write_data(data / name, [read_bytes(source.data / name)])
    sync_folder(data)
    description = {key: value for key, value in source.manifest.items() if key not in ("format", "version")}
    write_replay_manifest(folder, description, entries, DATA_FOLDERS[0])


def _steps_in(paths: Sequence[Path]) -> int:
    """Count the steps of some segments by their names. A later segment replaces those that have its rows."""
    logs: dict[str, list[Entry]] = {}
    for name in sorted(filter(None, (SegmentName.parse(path.name) for path in paths))):
        logs[name.log] = overlay(logs.get(name.log, []), [name.entry(0)])
    return sum(segment["steps"] for segments in logs.values() for segment in segments)


def _some(paths: Sequence[Path]) -> str:
    shown = ", ".join(map(str, paths[:NAMES_SHOWN]))
    return f"{shown} and {len(paths) - NAMES_SHOWN:,} more" if len(paths) > NAMES_SHOWN else shown
