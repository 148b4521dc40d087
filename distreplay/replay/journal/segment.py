"""Segments: files that hold consecutive rows of one shard, and can be checked and read alone.

The format is in docs/checkpoints.md. A manifest lists a segment by its *entry*: `file`, `start`, `rows`, `steps`
and `bytes`.
"""

import contextlib
import io
import json
import os
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from distreplay.errors import CorruptError, InputError
from distreplay.files import verify
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import IS_STEP

Entry = dict[str, Any]

ABOUT = "about.json"
_NAME = re.compile(r"rows-([0-9a-f]+)-(\d+)-(\d+)-(\d+)-(\d+)(-part)?\.npz")
_ZIP_ERRORS = (zipfile.BadZipFile, struct.error, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError)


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
    start, stop = newer[0]["start"], stop_of(newer[-1])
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
    """Raise CorruptError unless a segment is as it was written. Returns the `about` that it was written with."""
    if "sha256" in entry:  # a chunk of format 1
        verify(folder, entry)
        return {}
    with _opened(folder, entry) as archive:
        about = json.loads(archive.read(ABOUT))
        if archive.testzip() or about["file"] != entry["file"] or about["members"] != len(archive.namelist()):
            raise ValueError
        return about


def is_damaged(path: Path) -> bool:
    """Return whether a file is a segment that fails its checksums."""
    try:
        if SegmentName.parse(path.name):
            check_segment(path.parent, {"file": path.name})
    except InputError:
        return True
    return False


def read_segment(folder: Path, entry: Mapping[str, Any], dtype: np.dtype) -> Block:
    shape = entry["rows"], dtype.itemsize
    if "sha256" in entry:
        return Block(np.array(open_array(folder / entry["file"], "u1", shape)).view(dtype).ravel(), {})
    with _opened(folder, entry) as archive:
        arrays = {
            name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
            for name in archive.namelist()
            if name != ABOUT
        }
        rows, frames = arrays.pop("rows"), arrays.pop("frames")
        if (rows.dtype, rows.shape, frames.dtype, frames.ndim) != ("u1", shape, "u1", 1):
            raise ValueError
        if any((values.dtype, values.shape) != ("f8", shape[:1]) for values in arrays.values()):
            raise ValueError
    priorities = {name.removeprefix("priorities/"): values for name, values in arrays.items()}
    return Block(rows.view(dtype).ravel(), priorities, frames)


def open_array(path: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Map a .npy file into memory."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise CorruptError(f"{path} cannot be read: {error}") from None
    if (array.dtype, array.shape) != (dtype, shape):
        raise CorruptError(f"{path} holds {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}.")
    return array


def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Return the start of a .npy file, which the array's bytes follow."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


@contextlib.contextmanager
def _opened(folder: Path, entry: Mapping[str, Any]) -> Iterator[zipfile.ZipFile]:
    """Open a segment, and turn whatever goes wrong in reading it into CorruptError."""
    if not SegmentName.parse(entry["file"]):
        raise CorruptError(f"A manifest names {entry['file']!r}, which is no segment in {folder}.")
    path = folder / entry["file"]
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise CorruptError(f"{path} is missing.") from None
    except OSError as error:  # the file may be sound, so its steps are not to be given up
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError
            yield archive
    except _ZIP_ERRORS:
        raise CorruptError(f"{path} is cut short or corrupt.") from None
