"""Resetting and stepping games of several agents."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distreplay.core.steps import Steps
from distreplay.envs.randomness import env_seed
from distreplay.envs.stepper import BeforeReset, Begun, Stepper
from distreplay.envs.vector.teams import Teams


class TeamStepper(Stepper):
    """Steps games of several agents. Each agent's steps are its own episode, which may begin and end within a game."""

    env: Teams

    def reset(self, seeds: Sequence[int], before: BeforeReset = lambda seed: None) -> Begun:
        self._over = self._none
        for game in self.games.tolist():
            seed = env_seed(seeds[game % len(seeds)])
            before(seed)
            self._begin(game, seed)
        return Begun(self._admit(), self.games)

    def acting(self, rows: np.ndarray) -> np.ndarray:
        return self.env.live.nonzero()[0]

    def finished(self, steps: Steps) -> np.ndarray:
        over, self._over = self._over, self._none
        return over

    def restart(self, rows: np.ndarray) -> Begun | None:
        games = self._games_over()
        for game in games.tolist():
            self._begin(game, None)
        admitted = self._admit()
        return Begun(admitted, games) if len(admitted) else None

    def _step(self, actions: np.ndarray, rows: np.ndarray, acting: np.ndarray) -> Any:
        return self.env.step(actions[acting], acting)

    def _note_ends(self, ended: np.ndarray) -> None:
        self._over = self._games_over()
        self.idle_rewards = self.env.idle_rewards()

    def _games_over(self) -> np.ndarray:
        return np.flatnonzero([not game.playing for game in self.env.games])

    def _begin(self, game: int, seed: int | None) -> None:
        self._lengths.reshape(len(self.games), -1)[game] = 0
        self.call("in reset", self.env.begin, game, seed)

    def _admit(self) -> np.ndarray:
        rows, self.obs, self.info = self.call("in reset", self.env.admit)
        self._lengths[rows] = 0
        return rows
