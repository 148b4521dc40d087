"""Reading a spool of format 1, which is that of release 0.3.0. Its files have no checks and name no run."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np

from distreplay.acting.onnx_actor import about_model, open_session
from distreplay.client.pieces import Piece, episode_salt
from distreplay.client.protocol import NO_ID, RunDescription
from distreplay.client.records import record_dtype, seal, value_columns
from distreplay.client.stamp import UNKNOWN, StampedPolicy, looks_stamped

_NAME = re.compile(r"([A-Za-z0-9-]{1,64})_([0-9]{12})_([0-9]{1,9})\.steps")
_FIELDS = [
    ("step", "i8"),
    ("reward", "f4"),
    ("terminated", "?"),
    ("truncated", "?"),
    ("intervened", "?"),
    ("return", "f8"),
    ("success", "f4"),
    ("assisted", "?"),
    ("scored", "?"),
]
_SECTOR_BYTES = 512
_MAX_STEP = 2**31


def is_old_piece(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def read_description(data: bytes) -> RunDescription | None:
    """Returns None unless this is an old run.json."""
    try:
        run = RunDescription.from_json(json.loads(data))
        record_dtype(run)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return run


def read_policy(file: bytes) -> StampedPolicy | None:
    """Returns None unless this is an old policy.onnx that loads."""
    if looks_stamped(file):
        return None
    try:
        return StampedPolicy(NO_ID, int(about_model(open_session(file))["updates"]), UNKNOWN, file)
    except Exception:  # onnxruntime's errors have no common class
        return None


def record_bytes(recorded_for: RunDescription) -> int:
    return _dtype(recorded_for).itemsize


def convert_piece(name: str, data: bytes, recorded_for: RunDescription, run: str, layout: str) -> tuple[Piece, bytes]:
    """Return an old file as a piece of `run`, and its content in the dtype `layout` of today's records.

    A record that is out of its place, or that a blank sector reaches into, keeps its values and gets a wrong check.
    """
    found = _NAME.fullmatch(name)
    assert found
    actor = found[1]
    first = int(found[2])
    before = int(found[3])
    dtype = _dtype(recorded_for)
    old = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    starts = old["step"] - np.arange(len(old))
    start = next((int(n) for n, _ in Counter(starts.tolist()).most_common() if 0 <= n < _MAX_STEP), 0)
    sound = (starts == start) & ~_touch_blank_sectors(data, starts == start, dtype.itemsize)

    new = np.zeros(len(old), record_dtype(recorded_for))
    for field in dtype.names or ():
        if field != "scored":
            new[field] = old[field]
    new["rerecord"] = ~old["scored"] & (old["terminated"] | old["truncated"])
    new["policy_id"] = UNKNOWN
    salt = episode_salt(actor, first - before - start)
    for index in range(len(new)):
        seal(new[index : index + 1], salt)
    new["check"][~sound] ^= 1
    piece = Piece(actor=actor, first=first, before=before, start=start, salt=salt, run=run, layout=layout)
    return piece, new.tobytes() + data[old.nbytes :]


def _dtype(run: RunDescription) -> np.dtype:
    return np.dtype([*_FIELDS, *value_columns(run)])


def _touch_blank_sectors(data: bytes, in_place: np.ndarray, size: int) -> np.ndarray:
    """Which records share a sector of zeros with the number of a record that is out of its place."""
    touched = np.zeros(len(in_place), bool)
    for index in np.flatnonzero(~in_place).tolist():
        begin = index * size // _SECTOR_BYTES * _SECTOR_BYTES
        if not any(data[begin : begin + _SECTOR_BYTES]):
            touched[begin // size : -(-(begin + _SECTOR_BYTES) // size)] = True
    return touched
