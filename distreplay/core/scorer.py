"""Returns, lengths and success: one rule for workers, evaluators, `collect` and outside actors."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreplay.core.steps import Steps
from distreplay.core.values import as_number

SUCCESS_KEYS = ("is_success", "success", "next.success", "succeed")  # the last two are gym-hil's

# The outcomes of many games are an array of these. `success` is NaN where the env never said.
OUTCOME = np.dtype([("score", np.float64), ("length", np.int64), ("success", np.float64)])


@dataclass(frozen=True)
class Outcome:
    """How one game went."""

    score: float  # the sum of the env's own rewards
    length: int
    success: bool | None

    @classmethod
    def of(cls, row: np.void) -> "Outcome":
        score, length, success = row.tolist()
        return cls(score, length, None if math.isnan(success) else bool(success))


def said_success(keys: Container[str], read: Callable[[str], np.ndarray]) -> np.ndarray | None:
    """Return what some steps say of success: 1, 0, or NaN for a step that says nothing. None: no step does.

    `keys` are those of their info. `read` gives each step's number under a key, with NaN where it has none. A step is
    a success if any of the `SUCCESS_KEYS` is not 0. Beside an earlier key, one that holds no number is passed over.
    """
    said = None
    for key in SUCCESS_KEYS:
        if key not in keys:
            continue
        try:
            flags = np.abs(np.sign(read(key)))
        except Exception:
            if said is None or np.isnan(said).any():
                raise
            continue
        said = flags if said is None else np.fmax(said, flags)
    return said


def success_in(info: Mapping[str, Any]) -> np.ndarray | None:
    """`said_success` of one step's info. A key whose value is None counts as missing."""
    keys = [key for key in SUCCESS_KEYS if info.get(key) is not None]
    return said_success(keys, lambda key: np.array([as_number(f"info[{key!r}]", info[key])]))


class Scorer:
    """Scores `games` games at a time. Each has `team_size` rows, one after another, and a plain env is a game of one.

    A game's return is the sum of its rows' rewards, and its length the number of its turns. A row's success is that
    of its last step, or with `any_step` of any. A step that does not say is a failure, once an earlier one has said.
    A team succeeds if all of its rows that say have succeeded.
    """

    def __init__(self, games: int, team_size: int = 1, any_step: bool = False) -> None:
        self._team_size = team_size
        self._any_step = any_step
        self._returns = np.zeros(games)
        self.lengths = np.zeros(games, np.int64)
        self._success = np.full(games * team_size, np.nan)
        self._any_said = False
        self.plays_on = np.zeros(games, bool)  # past the point at which training would have begun a new game

    def begin(self, games: np.ndarray) -> None:
        self._returns[games] = 0
        self.lengths[games] = 0
        if self._any_said:
            self._success.reshape(-1, self._team_size)[games] = np.nan

    def forget(self) -> None:
        """Note that all games are cut off."""

    def finished(self, games: np.ndarray, steps: Steps) -> np.ndarray:
        """Return those of `games` that are over, now that their episodes have ended with these steps."""
        return games

    def restart(self, games: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Note that episodes have begun. Returns any games that only this has shown to be over, with their outcomes."""
        self.begin(games)
        return None

    def add(self, rows: np.ndarray | None, reward: np.ndarray, success: np.ndarray | None = None) -> None:
        """Count one turn of some rows, or with None of all. `success` is what `said_success` gives for them."""
        if self._team_size > 1:
            games = (np.arange(len(reward)) if rows is None else rows) // self._team_size
            np.add.at(self._returns, games, reward)
            self.lengths[np.unique(games)] += 1
        elif rows is None:
            self._returns = self._returns + reward  # `+=` takes twice as long on an array of one
            self.lengths = self.lengths + 1
        else:
            self._returns[rows] += reward
            self.lengths[rows] += 1
        if success is not None or self._any_said:
            self._note_success(slice(None) if rows is None else rows, success)

    def add_to_returns(self, reward: np.ndarray) -> None:
        """Count a reward for each game that belongs to no row's step."""
        self._returns += reward

    def outcomes(self, games: np.ndarray) -> np.ndarray:
        """Return how some games have gone so far, as an array of `OUTCOME`."""
        found = np.empty(len(games), OUTCOME)
        found["score"] = self._returns[games]
        found["length"] = self.lengths[games]
        if self._team_size == 1:
            found["success"] = self._success[games]
        else:
            found["success"] = np.fmin.reduce(self._success.reshape(-1, self._team_size)[games], 1)
        return found

    def _note_success(self, rows: np.ndarray | slice, success: np.ndarray | None) -> None:
        self._any_said = True
        earlier = self._success[rows]
        least = earlier if self._any_step else earlier * 0  # which keeps a NaN
        self._success[rows] = least if success is None else np.fmax(success, least)
