"""An outside actor's adder, and the `Steps` that it takes. The caller is the env loop, and has one env."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.client.info import is_intervention, is_rerecord
from distreplay.client.protocol import RunDescription, tensor_name
from distreplay.client.spool import Spool
from distreplay.client.stamp import UNKNOWN
from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError
from distreplay.core.readings import check_reward
from distreplay.core.scorer import Scorer, success_in
from distreplay.core.spaces import Space
from distreplay.core.steps import Steps
from distreplay.core.values import BadValue, as_dtype, as_flag, as_number, as_numbers, as_shape, number_or_nan

ONLY_ENV = np.array([0])


class SpoolAdder:
    """Writes each step to the spool at once, as a record that also has its episode's score so far.

    Beside those of `as_steps`, the steps' `extra` may have the record's `memory`, `policy_id` and `policy_updates`.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._run = spool.run
        self._parts = ActionParts(spool.run.action)
        self._scorer = Scorer(1, any_step=spool.run.success == "any")

    def begin(self, envs: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
        self._scorer.begin(envs)
        self._spool.begin(self._record_of(obs))

    def add(self, steps: Steps) -> None:
        last = self._spool.last
        assert last is not None
        extra = dict(steps.extra)
        self._scorer.add(steps.envs, steps.reward, extra.pop("success", None))
        record = self._record_of(steps.next_obs)
        _put(record, self._run.action, self._parts.split(steps.action))
        record["reward"] = steps.reward[0]
        record["terminated"] = steps.terminated[0]
        record["truncated"] = steps.ended[0] and not steps.terminated[0]
        record["policy_id"] = UNKNOWN
        for name, rows in steps.info.items():
            record[f"info/{name}"] = rows[0]
        for name, rows in extra.items():
            record[name] = rows[0]
        record["assisted"] = last["assisted"] or record["intervened"]
        record["rerecord"] |= last["rerecord"]
        self._spool.add(record)

    def cut(self, envs: np.ndarray) -> None:
        self._spool.end()

    def _record_of(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        record = np.zeros((), self._spool.dtype)
        record["return"], record["step"], record["success"] = self._scorer.outcomes(ONLY_ENV)[0].tolist()
        _put(record, self._run.obs, obs)
        return record


def as_steps(
    run: RunDescription,
    action: np.ndarray,
    obs: Mapping[str, np.ndarray],
    reward: Any,
    ends: tuple[Any, Any],
    info: Mapping[str, Any],
) -> Steps:
    """Check the rest of a step whose joined action and observation are checked. `ends` are its two flags."""
    reward = as_number("reward", reward)
    check_reward(reward)
    terminated = as_flag("terminated", ends[0])
    truncated = as_flag("truncated", ends[1])
    entries: dict[str, Any] = {name: number_or_nan(info.get(name)) for name in run.track}
    entries |= {name: _stored_entry(info, name, shape) for name, shape in run.info.items()}
    extra = one_row({"intervened": is_intervention(info), "rerecord": is_rerecord(info)})
    if (success := success_in(info)) is not None:
        extra["success"] = success
    return Steps(
        envs=ONLY_ENV,
        action=np.asarray(action)[None],
        next_obs=one_row(obs),
        reward=np.array([reward]),
        terminated=np.array([terminated]),
        ended=np.array([terminated or truncated]),
        info=one_row(entries),
        extra=extra,
    )


def one_row(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(value)[None] for name, value in values.items()}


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
    for path, rows in leaves.items():
        record[tensor_name(space, path)] = rows[0]
