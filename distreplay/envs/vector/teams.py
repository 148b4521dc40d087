"""PettingZoo's parallel envs as one vector env, with a row for each agent of each game."""

from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np

from distreplay.core.steps import IdleRewards, Leaves
from distreplay.envs.rendering import ByteFrames
from distreplay.envs.vector.base import EnvFailed, StepResult
from distreplay.envs.vector.copies import Copies
from distreplay.envs.vector.game import Game


class Member(gymnasium.Env):
    """One agent's view of a game that something else steps, so that the `env` options work on it as on a plain env."""

    def __init__(self, game: Game, agent: Any) -> None:
        self.game = game
        self.agent = agent
        self.observation_space = game.env.observation_space(agent)
        self.action_space = game.env.action_space(agent)
        self.metadata = getattr(game.env, "metadata", {})
        self.render_mode = getattr(game.env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        turn = self.game.newest[self.agent]
        return turn.obs, turn.info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        turn = self.game.results[self.agent]
        return turn.obs, turn.reward, turn.terminated, turn.truncated, turn.info

    def render(self) -> Any:
        return self.game.env.render()

    def close(self) -> None:
        if self.agent == self.game.agents[0]:
            self.game.env.close()


class FirstMember(Member):
    """A game, for what asks one env: videos, scripted policies and goal functions. It takes no steps."""

    def __init__(self, game: Game) -> None:
        super().__init__(game, game.agents[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.game.reset(seed)
        self.agent = min(self.game.playing, key=self.game.agents.index)
        return super().reset()

    def close(self) -> None:
        self.game.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.game.env.unwrapped, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.game.env.unwrapped, name)


class Teams(Copies):
    """Steps `count` games in turn. Agent a of game g has row g·team_size + a. Only `live` rows are stepped."""

    steps_together = True

    def __init__(
        self,
        make: Callable[[int], Game],
        wrap: Callable[[Member], gymnasium.Env],
        count: int,
        info_keys: Collection[str] | None,
    ) -> None:
        self.games = [make(index) for index in range(count)]
        self.team_size = len(self.games[0].agents)
        self._members = [Member(game, agent) for game in self.games for agent in game.agents]
        super().__init__(lambda row: wrap(self._members[row]), count * self.team_size, info_keys)
        self.live = np.zeros(self.num_envs, bool)
        self.first = ByteFrames(FirstMember(self.games[0]))

    def begin(self, index: int, seed: int | None) -> None:
        """Reset a game. Its agents begin with the next `admit`."""
        self.live[index * self.team_size :][: self.team_size] = False
        try:
            self.games[index].reset(seed)
        except Exception as error:
            raise EnvFailed(index * self.team_size) from error

    def admit(self) -> tuple[np.ndarray, Leaves, dict[str, Any]]:
        """Begin the episodes of the agents that have come into play. Returns their rows, and as `reset` does."""
        new = np.array([member.agent in member.game.playing for member in self._members]) & ~self.live
        self.live |= new
        return new.nonzero()[0], *self.reset(options={"reset_mask": new})

    def idle_rewards(self) -> IdleRewards:
        """What the last step paid to agents that did not act in it."""
        late = np.array([member.game.late.get(member.agent, 0.0) for member in self._members])
        unearned = [game.unearned for game in self.games]
        is_out = [member.game.may_pay_late(member.agent) for member in self._members]
        return IdleRewards(late.reshape(-1, self.team_size).sum(1) + unearned, late, np.array(is_out))

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        assert envs is not None
        chosen: dict[int, dict[Any, Any]] = {}
        for row, action in zip(envs.tolist(), actions.copy(), strict=True):
            chosen.setdefault(row // self.team_size, {})[self._members[row].agent] = self.parts.for_env(action)
        for index, of_game in chosen.items():
            try:
                self.games[index].step(of_game)
            except Exception as error:
                raise EnvFailed(index * self.team_size) from error
        result = super().step(actions, envs)
        self.live &= ~(result.terminated | result.truncated)
        return result
