"""Reading a log back: the segments that came after a manifest, and the holes that damaged ones leave."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.errors import CorruptError
from distreplay.core.files import list_folder, retried, verify
from distreplay.replay.journal.folder import content_of
from distreplay.replay.journal.npy import open_array
from distreplay.replay.journal.segment import (
    Entry,
    SegmentName,
    check_segment,
    overlay,
    read_segment,
    stop_of,
)
from distreplay.replay.storage.block import Block, cut
from distreplay.replay.storage.layout import CONTINUES, IS_STEP, TERMINATED, Layout

BLANK_BYTES = 8_000_000  # of one block of the rows that fill a hole


@dataclass
class Recovered:
    entry: Entry  # lists only sound files
    notes: Mapping[str, Any] = field(default_factory=dict)  # of the newest flush after the manifest
    damage: list[str] = field(default_factory=list)  # a message for each file that costs something
    damaged: list[str] = field(default_factory=list)  # the files that were left out, whatever that costs
    lost_past_head: int = 0  # steps of damaged segments that are newer than `entry`, which so does not count them


def recover(folder: Path, entry: Entry, follow: bool, check_listed: bool = True) -> Recovered:
    """Leave out a shard's damaged files, and with `follow` add the flushes that its log has had since `entry`."""
    names = _later_segments(folder, entry) if follow else []
    whole = {name.flush for name in names if not name.part}
    later = [name.entry(_size(folder / str(name))) for name in names if name.flush in whole]
    found = Recovered({**entry, "flush": max((name.flush for name in names), default=entry["flush"])})
    found.damaged = [str(name) for name in names if name.flush not in whole]
    broken: list[tuple[Entry, Exception]] = []

    def check(segment: Entry) -> dict[str, Any] | None:
        try:
            return check_segment(folder, segment)
        except CorruptError as error:
            broken.append((segment, error))
            found.damaged.append(segment["file"])
            return None

    sound = [segment for segment in entry["chunks"] if not check_listed or check(segment) is not None]
    for segment in later:
        if (about := check(segment)) is not None:
            if sound and segment["start"] < stop_of(sound[-1]):
                sound = overlay(sound, [segment])
            else:
                sound.append(segment)
            if "state" in about:
                found.entry = found.entry | about["state"]
                found.notes = about["notes"]
    tail = found.entry["tail"]
    head = found.entry["head"]
    found.entry["chunks"] = [segment for segment in sound if stop_of(segment) > tail and segment["start"] < head]

    holes = holes_in(found.entry)
    for segment, error in broken:
        if stop_of(segment) > head or any(_overlap(hole, segment) for hole in holes):
            found.damage.append(f"{error} It held {content_of(segment)}.")
            found.lost_past_head += segment["steps"] if segment["start"] >= head else 0
    for hole in holes:  # those before the manifest's head were known when it was written
        if hole.stop > entry["head"] and not any(_overlap(hole, segment) for segment, _ in broken):
            files = folder / f"rows-{entry['log']}-*"
            found.damage.append(f"No file {files} has the {len(hole):,} observations from {hole.start} on.")

    found.entry["priorities"] = {}
    for name, file in entry["priorities"].items():
        try:
            if check_listed:
                verify(folder, file)
            found.entry["priorities"][name] = file
        except CorruptError as error:
            found.damage.append(f"{error} It held the newest priorities; the steps have their earlier ones.")
            found.damaged.append(file["file"])
    return found


def holes_in(entry: Mapping[str, Any]) -> list[range]:
    """Return the positions that a shard held, and that none of its segments has."""
    starts = [entry["tail"], *map(stop_of, entry["chunks"])]
    stops = [*(segment["start"] for segment in entry["chunks"]), entry["head"]]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def read_blocks(folder: Path, entry: Mapping[str, Any], layout: Layout, priorities: Sequence[str]) -> Iterator[Block]:
    """Yield a shard's rows from its tail to its head, each with the newest that is known of these `priorities`.

    A hole is filled with blank rows, so that positions stay. A priority that was not saved starts at 1.
    """
    tail = entry["tail"]
    head = entry["head"]
    holes = holes_in(entry)
    dtype = layout.stored.dtype
    history = layout.spec.history
    saved = {
        name: (file["start"], open_array(folder / file["file"], "f8", (file["rows"],)))
        for name, file in entry["priorities"].items()
    }
    position = tail
    for segment in entry["chunks"]:
        yield from _blank(segment["start"] - position, dtype, priorities)
        start = max(segment["start"], tail)
        position = min(stop_of(segment), head)
        block = read_segment(folder, segment, dtype)
        if position - start < segment["rows"]:
            block = cut(block, start - segment["start"], position - segment["start"])
        values = {name: block.priorities.get(name, np.ones(len(block.rows))) for name in priorities}
        for name in saved.keys() & values.keys():
            first, array = saved[name]
            if (low := max(start, first)) < (high := min(position, first + len(array))):
                values[name][low - start : high - start] = array[low - first : high - first]
        for hole in holes:
            _cut_at(hole, block.rows, start, history)
        yield Block(block.rows, values, block.frames)
    yield from _blank(head - position, dtype, priorities)


def _later_segments(folder: Path, entry: Entry) -> list[SegmentName]:
    """Return the segments that a shard's log has had since `entry`, in order."""
    paths = list_folder(folder, f"rows-{entry['log']}-*.npz") if entry["log"] else []
    names = [SegmentName.parse(path.name) for path in paths]
    return sorted(name for name in names if name and name.flush > entry["flush"])


def _size(path: Path) -> int:
    try:
        return retried(path, path.stat).st_size
    except CorruptError:  # a live run has just deleted it
        return 0


def _overlap(hole: range, segment: Entry) -> bool:
    return segment["start"] < hole.stop and hole.start < stop_of(segment)


def _blank(count: int, dtype: np.dtype, priorities: Sequence[str]) -> Iterator[Block]:
    most = max(BLANK_BYTES // dtype.itemsize, 1)
    for start in range(0, count, most):
        rows = np.zeros(min(most, count - start), dtype)
        yield Block(rows, {name: np.zeros(len(rows)) for name in priorities})


def _cut_at(hole: range, rows: np.ndarray, start: int, history: int) -> None:
    """Rewrite the headers of rows from position `start` on, so that none of them refers to a row in the hole.

    An episode that runs into the hole ends before it, as if truncated. One that comes out of it has lost its start.
    """
    positions = np.arange(start, start + len(rows))
    flags = rows["flags"]
    if start < hole.start:
        room = hole.start - 1 - positions
        short = rows["ahead"] > room
        rows["ahead"][short] = room[short]
        flags[short] &= ~(TERMINATED | CONTINUES)
        flags[room == 0] &= ~IS_STEP
    else:
        room = positions - hole.stop
        short = rows["behind"] > room
        rows["behind"][short] = room[short]
        flags[short & (np.minimum(rows["step"], history) > room)] &= ~IS_STEP
