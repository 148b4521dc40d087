"""Segments: files that hold consecutive rows of one shard, and can be checked and read alone.

The format is in docs/checkpoints.md. A manifest lists a segment by its *entry*: `file`, `start`, `rows`, `steps`
and `bytes`.
"""

import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from distreplay.core.errors import CorruptError
from distreplay.core.files import read_bytes, verify
from distreplay.replay.frames.refs import ref_fields
from distreplay.replay.journal import format_1
from distreplay.replay.journal.npy import npy_header, parse_array, parsing
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import IS_STEP

Entry = dict[str, Any]

ABOUT = "about.json"
_NAME = re.compile(r"rows-([0-9a-f]+)-(\d+)-(\d+)-(\d+)-(\d+)(-part)?\.npz")
_COUNTERS = "tail", "head", "size", "evicted", "incarnation", "reach"


class SegmentName(NamedTuple):
    """What a segment's file name says, which is all that can be known of a damaged one."""

    log: str
    flush: int  # counts the flushes of its log
    start: int
    rows: int
    steps: int
    part: bool  # more segments of the same flush follow

    @classmethod
    def parse(cls, name: str) -> Self | None:
        found = _NAME.fullmatch(name)
        return found and cls(found[1], int(found[2]), int(found[3]), int(found[4]), int(found[5]), bool(found[6]))

    def __str__(self) -> str:
        return f"rows-{self.log}-{self.flush:08d}-{self.start}-{self.rows}-{self.steps}{'-part' * self.part}.npz"

    def entry(self, size: int) -> Entry:
        return {"file": str(self), "start": self.start, "rows": self.rows, "steps": self.steps, "bytes": size}


def in_log_order(names: Iterable[str]) -> list[str]:
    """Sort files or their paths so that each log's segments are in the order in which they were written."""
    return sorted(names, key=lambda name: SegmentName.parse(name.rpartition("/")[2]) or (name,))


def stop_of(entry: Mapping[str, Any]) -> int:
    return entry["start"] + entry["rows"]


def overlay(segments: Sequence[Entry], newer: Sequence[Entry]) -> list[Entry]:
    """Put consecutive `newer` segments in the place of those that have any of their rows."""
    if not newer:
        return list(segments)
    start = newer[0]["start"]
    stop = stop_of(newer[-1])
    before = [entry for entry in segments if stop_of(entry) <= start]
    return [*before, *newer, *(entry for entry in segments if entry["start"] >= stop)]


def steps_in(rows: np.ndarray) -> int:
    return int(np.count_nonzero(rows["flags"] & IS_STEP))


def write_segment(folder: Path, name: SegmentName, block: Block, about: Mapping[str, Any]) -> Entry:
    """Write and sync a segment. It has its name only once it is whole."""
    arrays = {"rows": block.rows[:, None].view(np.uint8), "frames": block.frames}
    arrays.update({f"priorities/{priority}": values for priority, values in block.priorities.items()})
    scratch = folder / f".{name}.part"
    try:
        with scratch.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(ABOUT, json.dumps({**about, "file": str(name), "members": len(arrays) + 1}))
                for key, array in arrays.items():
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        member.write(npy_header(array.dtype.str, array.shape))
                        member.write(array.ravel().view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        scratch.replace(folder / str(name))
    except OSError as error:
        scratch.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(folder)) from None
    return name.entry(size)


def check_segment(folder: Path, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `about` that a segment was written with.

    Raises CorruptError if the segment is missing or has changed, and Unreadable if the system fails to read it.
    """
    if format_1.is_chunk(entry):
        verify(folder, entry)
        return {}
    about, _ = _read_members(folder, entry)
    return about


def is_damaged(path: Path) -> bool:
    """Return whether a file is a segment that is missing or fails its checksums. Raises Unreadable if reads fail."""
    try:
        if SegmentName.parse(path.name):
            check_segment(path.parent, {"file": path.name})
    except CorruptError:
        return True
    return False


def read_segment(folder: Path, entry: Mapping[str, Any], dtype: np.dtype) -> Block:
    """Return a segment's rows, which have this dtype. Raises what `check_segment` does."""
    if format_1.is_chunk(entry):
        return format_1.read_chunk(folder, entry, dtype)
    path = folder / entry["file"]
    shape = entry["rows"], dtype.itemsize
    _, members = _read_members(folder, entry)
    with parsing(path):
        rows = parse_array(members.pop("rows.npy"), "u1", shape).view(dtype).ravel()
        frames = parse_array(members.pop("frames.npy"), "u1")
        priorities = {
            name.removeprefix("priorities/").removesuffix(".npy"): parse_array(data, "f8", shape[:1])
            for name, data in members.items()
        }
        _check_references(rows, len(frames))
    return Block(rows, priorities, frames)


def _read_members(folder: Path, entry: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return a segment's `about`, and its other members by name. Each has passed its CRC."""
    name = SegmentName.parse(entry["file"])
    if not name:
        raise CorruptError(f"A manifest names {entry['file']!r}, which is no segment in {folder}.")
    path = folder / entry["file"]
    data = read_bytes(path)  # all at once, as zipfile would report a failed read as a bad file
    with parsing(path), zipfile.ZipFile(io.BytesIO(data)) as archive:
        listed = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in listed):
            raise ValueError
        members = {member.filename: archive.read(member) for member in listed}
        about = json.loads(members.pop(ABOUT))
        if about["file"] != entry["file"] or about["members"] != len(members) + 1:
            raise ValueError
        if "state" in about:
            _check_state(about["state"], about["notes"], name)
    return about, members


def _check_state(state: Any, notes: Any, name: SegmentName) -> None:
    """Raise one of PARSE_ERRORS unless a recovery can take this for the state of the segment's shard."""
    if not all(isinstance(part, dict) for part in (state, notes, state["counts"], state["rng"])):
        raise ValueError
    if not all(type(number) is int for number in (*(state[key] for key in _COUNTERS), *state["counts"].values())):
        raise ValueError
    if not 0 <= state["tail"] <= state["head"] or (not name.part and state["head"] > name.start + name.rows):
        raise ValueError
    if not all(len(push) == 3 for push in state.get("pushes", ())):
        raise ValueError


def _check_references(rows: np.ndarray, frame_bytes: int) -> None:
    """Raise ValueError if a row refers to rows or frames that cannot be there, which kernels would read unchecked."""
    ahead = rows["ahead"]
    if (ahead < 0).any() or (rows["behind"] < 0).any():
        raise ValueError
    if ((ahead[:-1] > 0) & (ahead[1:] != ahead[:-1] - 1)).any():
        raise ValueError
    for name in ref_fields(rows.dtype):
        refs = rows[name]
        base_start = refs["start"] - refs["base"]
        for start, size in (refs["start"], refs["size"]), (base_start, refs["base_size"]):
            if ((size != 0) & ((size < 0) | (start < 0) | (start > frame_bytes - size.astype(np.int64)))).any():
                raise ValueError
        has_base = refs["base_size"] > 0
        if (has_base != (refs["base"] > 0)).any() or (has_base & (refs["size"] == 0)).any():
            raise ValueError
