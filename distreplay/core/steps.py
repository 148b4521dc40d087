"""One step of many envs, as the env loop passes it on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Leaves = dict[str, np.ndarray]  # the arrays of an observation by path, each with the envs on its first axis


class Steps(NamedTuple):
    """One step of each of some envs. Every array has a row for each, already checked against its space.

    The arrays may be the env's own, so they are valid only until its next step.
    """

    envs: np.ndarray
    action: np.ndarray  # joined, where the space is a Dict or a Tuple
    next_obs: Mapping[str, np.ndarray]  # by path; after an episode's end, its last observation
    reward: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # terminated or truncated
    info: Mapping[str, np.ndarray] = {}  # the entries that are stored
    extra: Mapping[str, np.ndarray] = {}  # what the actor gave beside its actions

    def part(self, rows: slice | np.ndarray) -> "Steps":
        def cut(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: column[rows] for name, column in value.items()}
            return value[rows]

        return Steps(*map(cut, self))


class IdleRewards(NamedTuple):
    """What one step of some games of several agents paid to those that did not act in it."""

    by_game: np.ndarray  # all of it
    late: np.ndarray  # for each row, what its last step gains, now that its episode has ended
    may_get_more: np.ndarray  # for each row, whether its episode has ended and its game goes on
