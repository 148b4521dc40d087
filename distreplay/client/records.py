"""An outside actor's steps as records of one size, each with a check of its own."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.client.info import is_intervention, is_rerecord
from distreplay.client.protocol import RunDescription, tensor_name
from distreplay.client.stamp import UNKNOWN
from distreplay.core.errors import InputError
from distreplay.core.readings import check_reward
from distreplay.core.scorer import Scorer, success_in
from distreplay.core.spaces import Space
from distreplay.core.values import BadValue, as_dtype, as_flag, as_number, as_numbers, as_shape, number_or_nan

Column = tuple[str, Any, tuple[int, ...]]

_ONLY_GAME = np.array([0])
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


class Records:
    """Makes the records of one episode after another: `first`, and then `after` for each step."""

    def __init__(self, run: RunDescription) -> None:
        self.run = run
        self.dtype = np.dtype([*_OF_THE_STEP, *_OF_THE_EPISODE_SO_FAR, *value_columns(run)])
        self._scorer = Scorer(1, any_step=run.success == "any")

    def first(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        record = np.zeros((), self.dtype)
        self._scorer.begin(_ONLY_GAME)
        self._put_score(record)
        _put(record, self.run.obs, obs)
        return record

    def after(
        self,
        last: np.ndarray,
        action: Mapping[str, np.ndarray],
        obs: Mapping[str, np.ndarray],
        reward: Any,
        ends: tuple[Any, Any],
        info: Mapping[str, Any],
    ) -> np.ndarray:
        """Check a step, and return the record that follows `last`. `ends` are its two flags."""
        reward = as_number("reward", reward)
        check_reward(reward)
        record = np.zeros((), self.dtype)
        _put(record, self.run.obs, obs)
        _put(record, self.run.action, action)
        record["reward"] = reward
        record["terminated"] = as_flag("terminated", ends[0])
        record["truncated"] = as_flag("truncated", ends[1])
        record["intervened"] = is_intervention(info)
        self._scorer.add(_ONLY_GAME, np.array([reward]), success_in(info))
        self._put_score(record)
        record["assisted"] = last["assisted"] or record["intervened"]
        record["rerecord"] = is_rerecord(info) or last["rerecord"]
        record["policy_id"] = UNKNOWN
        for name in self.run.track:
            record[f"info/{name}"] = number_or_nan(info.get(name))
        for name, shape in self.run.info.items():
            record[f"info/{name}"] = _stored_entry(info, name, shape)
        return record

    def _put_score(self, record: np.ndarray) -> None:
        record["return"], record["step"], record["success"] = self._scorer.outcomes(_ONLY_GAME)[0].tolist()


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


def _stored_entry(info: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    label = f"info[{name!r}]"
    if name not in info:
        raise InputError(f"The run stores {label}, but this step has only {list(info)}.")
    values = as_numbers(label, info[name])
    try:
        values = as_shape(label, values, shape)
    except BadValue as error:
        setting = f"ingest.info.{name}.shape={list(values.shape)}".replace(", ", ",")
        raise BadValue(f"{error} If that is its shape, start the run with {setting}.") from None
    return as_dtype(label, values, np.dtype(float))


def _put(record: np.ndarray, space: Space, leaves: Mapping[str, np.ndarray]) -> None:
    for path, value in leaves.items():
        record[tensor_name(space, path)] = value
