"""An outside actor's steps as records of one size, and those as the tensors of a message."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from distreplay.client.protocol import RunDescription, tensor_name
from distreplay.errors import InputError
from distreplay.spaces import Space
from distreplay.values import as_dtype, as_flag, as_number, as_shape, number_or_nan

SUCCESS_KEYS = ("is_success", "success", "next.success", "succeed")  # the last two are gym-hil's
EXECUTED_KEYS = ("teleop_action", "action_intervention", "intervene_action")  # gym-hil's, its older one, HIL-SERL's
_FLAG_KEYS = ("is_intervention", "rerecord_episode", *SUCCESS_KEYS)

# An episode's first record has only its observation. Each other has a step, and the observation after it.
_STEP = [("step", "i8"), ("reward", "f4"), ("terminated", "?"), ("truncated", "?"), ("intervened", "?")]
_SO_FAR = [("return", "f8"), ("success", "f4"), ("assisted", "?"), ("scored", "?")]


class Records:
    def __init__(self, run: RunDescription) -> None:
        self.run = run
        self._obs, self._action = _columns(run.obs), _columns(run.action)
        self._info = [
            (f"info/{name}", "f8", run.info.get(name, ())) for name in {**dict.fromkeys(run.track), **run.info}
        ]
        self._memory = [("memory", "f4", (run.memory_size,))] if run.memory_size else []
        self.dtype = np.dtype([*_STEP, *_SO_FAR, *self._obs, *self._action, *self._info, *self._memory])

    def first(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        record = np.zeros((), self.dtype)
        record["success"] = np.nan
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
        record = np.zeros((), self.dtype)
        _put(record, self.run.obs, obs)
        _put(record, self.run.action, action)
        record["step"], record["reward"] = last["step"] + 1, (value := as_number("reward", reward))
        record["terminated"], record["truncated"] = as_flag("terminated", ends[0]), as_flag("truncated", ends[1])
        record["return"], record["intervened"] = last["return"] + value, is_intervention(info)
        record["assisted"] = last["assisted"] | record["intervened"]
        rerecord = as_flag("info['rerecord_episode']", info.get("rerecord_episode", False))
        record["scored"] = not rerecord and (last["scored"] or last["step"] == 0)
        said = [as_number(f"info[{key!r}]", info[key]) != 0 for key in SUCCESS_KEYS if key in info]
        now = float(any(said)) if said or not np.isnan(last["success"]) else np.nan
        record["success"] = np.fmax(now, last["success"]) if self.run.success == "any" else now
        for name in self.run.track:
            record[f"info/{name}"] = number_or_nan(info.get(name))
        for name, shape in self.run.info.items():
            if name not in info:
                raise InputError(f"The run stores info[{name!r}], but this step has only {list(info)}.")
            label = f"info[{name!r}]"
            record[f"info/{name}"] = as_dtype(label, as_shape(label, info[name], shape), np.dtype(float))
        return record

    def tensors(self, records: np.ndarray, before: int, steps: int, continues: bool) -> dict[str, np.ndarray]:
        """The tensors of an episode or a piece, in which `steps` of its own follow `before` that it repeats."""
        last, of_steps = records[-1], [column[0] for column in (*self._action, *self._info, *self._memory)]
        found: dict[str, Any] = {name: records[name] for name, *_ in self._obs}
        found |= {name: records[name][1:] for name in (*of_steps, "reward", "intervened")}
        found |= {"start": records["step"][0], "before": before, "after": len(records) - 1 - before - steps}
        found |= {"continues": continues, "terminated": last["terminated"] and not continues}
        if (last["terminated"] or last["truncated"]) and last["scored"] and not continues:
            found["return"], found["assisted"] = last["return"], last["assisted"]
            if not np.isnan(last["success"]):
                found["success"] = bool(last["success"])
        if not last["scored"] and not continues:
            found["rerecord"] = True
        return {name: np.array(values, order="C") for name, values in found.items()}


def by_name(info: Mapping[Any, Any] | None) -> Mapping[str, Any]:
    """An info in which a key that is an Enum, as LeRobot's are, is replaced by its value.

    A flag that is there in both forms, the env's and the teleoperator's, is true if either is.
    """
    if not info:
        return {}
    named = {key: value for key, value in info.items() if not isinstance(key, Enum)}
    for key, value in info.items():
        if isinstance(key, Enum):
            if key.value in named and key.value in _FLAG_KEYS:
                label = f"info[{key.value!r}]"
                value = as_flag(label, value) or as_flag(label, named[key.value])
            named[key.value] = value
    return named


def is_intervention(info: Mapping[str, Any]) -> bool:
    return as_flag("info['is_intervention']", info.get("is_intervention", "intervene_action" in info))


def executed(action: Any, info: Mapping[str, Any]) -> Any:
    """The action that the env carried out: the operator's, where one took over and the info has it."""
    return next((info[key] for key in EXECUTED_KEYS if key in info), action) if is_intervention(info) else action


def checked(space: Space, value: Any) -> dict[str, np.ndarray]:
    """The leaves of an observation or an action by path, in their shapes and dtypes."""
    flat = space.flatten(value)
    return {path: leaf.convert(space.label(path), flat[path]) for path, leaf in space.leaves.items()}


def _columns(space: Space) -> list[tuple[str, np.dtype, tuple[int, ...]]]:
    return [(tensor_name(space, path), leaf.dtype, leaf.shape) for path, leaf in space.leaves.items()]


def _put(record: np.ndarray, space: Space, leaves: Mapping[str, np.ndarray]) -> None:
    for path, value in leaves.items():
        record[tensor_name(space, path)] = value
