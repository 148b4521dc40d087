"""Stepping games of several agents. Each agent's steps are its own episode, and a score is a whole game's."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from distreplay.collecting.vector_runner import VectorRunner
from distreplay.core.scorer import OUTCOME
from distreplay.core.spaces import Space
from distreplay.core.steps import Steps
from distreplay.envs.build import EnvFactory
from distreplay.envs.vector.teams import Teams
from distreplay.replay.spec import Column


class TeamRunner(VectorRunner):
    """A game's score is the sum of all its agents' rewards. It succeeds if all of them that say have succeeded."""

    env: Teams

    def reset(self, seeds: Sequence[int], before: Callable[[int], None] = lambda seed: None) -> np.ndarray:
        self._totals, self._turns = np.zeros(len(self.games)), np.zeros(len(self.games), np.int64)
        self._over = self.games[:0]
        for game in self.games.tolist():
            before(seed := seeds[game % len(seeds)])
            self._begin(game, seed)
        return self._admit()

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Steps:
        (live,) = self.env.live.nonzero()
        steps = super().step(actions[live], live)
        np.add.at(self._totals, live // self.team_size, steps.reward)
        self._turns += 1
        self._over = np.flatnonzero([not game.playing for game in self.env.games])
        return steps

    def restart(self) -> np.ndarray:
        for index, game in enumerate(self.env.games):
            if not game.playing:
                self._begin(index, None)
        return self._admit()

    def finished(self, steps: Steps) -> np.ndarray:
        over, self._over = self._over, self.games[:0]
        return over

    def outcomes(self, games: np.ndarray) -> np.ndarray:
        found = np.empty(len(games), OUTCOME)
        found["score"], found["length"] = self._totals[games], self._turns[games]
        found["success"] = np.fmin.reduce(self._success.reshape(len(self.games), -1)[games], 1)
        return found

    @property
    def game_lengths(self) -> np.ndarray:
        return self._turns

    def _begin(self, game: int, seed: int | None) -> None:
        self._clear(self.all[game * self.team_size :][: self.team_size])
        self._totals[game], self._turns[game] = 0, 0
        self.call("in reset", self.env.begin, game, seed)

    def _admit(self) -> np.ndarray:
        rows, obs = self.call("in reset", self.env.admit)
        self.obs = self.guard.observed(obs)
        self._clear(rows)
        return rows


def make_runner(
    factory: EnvFactory,
    action: Space,
    where: str,
    count: int,
    rendered: int = 0,
    info: Mapping[str, Column] | None = None,
    threads: int = 1,
    track: Sequence[str] = (),
    watched: Space | None = None,
) -> VectorRunner:
    """Build the runner that suits the env. A factory learns that an env has several agents only by building one."""
    if not factory.is_team:
        runner = VectorRunner(factory, where, count, rendered, info, threads, action, track, watched)
        if not factory.is_team:
            return runner
        runner.env.close()
    return TeamRunner(factory, where, count, rendered, info, threads, action, track, watched)
