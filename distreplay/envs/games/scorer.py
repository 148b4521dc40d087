"""Scoring an env's own games, where the episodes and rewards that the agent sees may be other ones."""

import logging

import numpy as np

from distreplay.core.scorer import Scorer
from distreplay.core.steps import Steps
from distreplay.core.tally import ReadTallies

log = logging.getLogger(__name__)


class GameScorer(Scorer):
    """A game lasts until the env itself ends it, or a wrapper ends an episode and resets the env.

    If that wrapper ended the episode for a lost life, the game is not whole. With `whole_games` its reset is held back,
    and the game goes on. Otherwise no later game counts either, as the best would be left: those with no life lost.

    With `own_rewards`, the score is the sum of the env's rewards, and otherwise of those that are added.
    """

    def __init__(
        self, games: int, team_size: int, any_step: bool, *, read: ReadTallies, own_rewards: bool, whole_games: bool
    ) -> None:
        super().__init__(games, team_size, any_step)
        self._read = read
        self._own_rewards = own_rewards
        self._whole_games = whole_games
        self._restarts = np.zeros(games, np.int64)  # as each game's episode began
        self._earlier = np.zeros(games)  # what an env that has not been reset had paid before this game
        self._paused = np.zeros(games, bool)  # its episode has ended, and the reset will show whether it goes on
        self._lost_life = np.zeros(games, bool)  # why that episode ended
        self._counts_games = True

    def forget(self) -> None:
        self._paused[:] = False
        self.plays_on[:] = False

    def finished(self, games: np.ndarray, steps: Steps) -> np.ndarray:
        if not len(games):
            return games
        tallies = self._read(games)
        over = np.where(tallies["restarts"] == self._restarts[games], tallies["over"], tallies["last_over"])
        terminated = np.isin(games, steps.envs[steps.terminated] // self._team_size)
        failed = terminated & (super().outcomes(games)["success"] != 1)
        self._paused[games] = ~over & (failed | tallies["has_lives"])
        self._lost_life[games] = failed & tallies["has_lives"]
        return games[~self._paused[games] & self._counts_games]

    def restart(self, games: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if not len(games):
            return None
        tallies = self._read(games)
        restarted = tallies["restarts"] != self._restarts[games]
        paused = self._paused[games]
        cut_short = paused & restarted & self._lost_life[games] & ~tallies["last_over"]
        goes_on = paused & (~restarted | (cut_short & tallies["held"]))
        if self._counts_games and not self._whole_games and cut_short.any():
            self._counts_games = False
            log.warning("Training starts a new game at each lost life, so only evaluations give returns.")
        over = games[paused & ~goes_on & self._counts_games]
        finished = (over, self.outcomes(over)) if len(over) else None

        self.plays_on[games[goes_on & restarted]] = True
        self.begin(games[~goes_on])
        earlier = np.where(restarted & ~tallies["held"], 0, np.nan_to_num(tallies["score"]))
        self._earlier[games[~goes_on]] = earlier[~goes_on]
        self._restarts[games] = tallies["restarts"]
        self._paused[games] = False
        return finished

    def outcomes(self, games: np.ndarray) -> np.ndarray:
        found = super().outcomes(games)
        if self._own_rewards and len(games):
            tallies = self._read(games)
            restarted = tallies["restarts"] != self._restarts[games]
            own = np.where(restarted, tallies["last_score"], tallies["score"]) - self._earlier[games]
            found["score"] = np.where(np.isnan(own), found["score"], own)
        return found
