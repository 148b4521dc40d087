"""An outside actor's steps as records of one size, each with a check of its own."""

import zlib
from typing import Any

import numpy as np

from distreplay.client.protocol import RunDescription, tensor_name

Column = tuple[str, Any, tuple[int, ...]]

# An episode's first record has only its observation. Each other has a step, and the observation after it.
_CHECK_BYTES = 4
_OF_THE_STEP = [
    ("check", "<u4"),  # the CRC-32 of the rest
    ("step", "<i8"),
    ("reward", "<f4"),
    ("terminated", "?"),
    ("truncated", "?"),
    ("intervened", "?"),
]
_OF_THE_EPISODE_SO_FAR = [
    ("return", "<f8"),
    ("success", "<f4"),  # NaN, where no step has said
    ("assisted", "?"),
    ("rerecord", "?"),
    ("policy_id", "<i8"),  # UNKNOWN, unless one policy has played all of it
    ("policy_updates", "<i8"),
]


def record_dtype(run: RunDescription) -> np.dtype:
    return np.dtype([*_OF_THE_STEP, *_OF_THE_EPISODE_SO_FAR, *value_columns(run)])


def value_columns(run: RunDescription) -> list[Column]:
    """The fields of a record that depend on the run. Each is named as its tensor in a message is."""
    columns: list[Column] = []
    for space in (run.obs, run.action):
        columns += [(tensor_name(space, path), leaf.dtype, leaf.shape) for path, leaf in space.leaves.items()]
    for name in {**dict.fromkeys(run.track), **run.info}:
        columns.append((f"info/{name}", "<f8", run.info.get(name, ())))
    if run.memory_size:
        columns.append(("memory", "<f4", (run.memory_size,)))
    return columns


def seal(record: np.ndarray, salt: int) -> memoryview:
    """Set the check of one record, and return its bytes. With its episode's `salt`, it is valid in no other."""
    data = record.reshape(1).view(np.uint8).data
    record["check"] = zlib.crc32(data[_CHECK_BYTES:], salt)
    return data


def are_sound(records: np.ndarray, salt: int, start: int) -> np.ndarray:
    """For each record of a file that begins at step `start`, whether it is as it was written, and in its place."""
    data = records.view(np.uint8).data
    size = records.itemsize
    checks = [zlib.crc32(data[at + _CHECK_BYTES : at + size], salt) for at in range(0, len(data), size)]
    in_place = records["step"] == start + np.arange(len(records))
    return np.asarray(in_place & (records["check"] == np.array(checks, np.uint32)))
