"""PettingZoo's parallel envs as one vector env, with a row for each agent of each game."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.imports import call_path, shape_of
from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue, as_flag, check_result
from distreplay.envs.action_mask import legal_sample, mask_in
from distreplay.envs.rendering import ByteFrames
from distreplay.envs.settings import EnvSettings, as_plugin
from distreplay.envs.vector.base import EnvFailed, StepResult
from distreplay.envs.vector.copies import Copies

ONE_AGENT_ONLY = {"pixels": False, "action_repeat": 1, "atari": False}  # with the values at which they are off


def is_parallel_env(made: Any, what: str) -> bool:
    """Whether it is a PettingZoo parallel env. Raises InputError for a turn-based one."""
    if (pettingzoo := sys.modules.get("pettingzoo")) is None:
        return False
    if isinstance(made, pettingzoo.AECEnv):
        raise InputError(
            f"{what} gives a turn-based (AEC) PettingZoo env, but a shared policy needs agents that act at once. Name "
            "its module's parallel_env, or return pettingzoo.utils.aec_to_parallel(env) if its turns allow that."
        )
    return isinstance(made, pettingzoo.ParallelEnv)


class Game:
    """A parallel env inside `env.wrappers`. `results` has what it last gave each agent, as a step's five values."""

    def __init__(self, env: Any, settings: EnvSettings) -> None:
        for name, off in ONE_AGENT_ONLY.items():
            if getattr(settings, name) != off:
                raise InputError(f"env.{name} works on one agent, but {settings.id} has several. Remove it.")
        for index, wrapper in enumerate(map(as_plugin, settings.wrappers)):
            what = f"env.wrappers.{index}"
            if not is_parallel_env(env := call_path(wrapper.name, what, {"env": env}, wrapper.args), what):
                raise InputError(f"{what} {wrapper.name} must return a PettingZoo parallel env, not {shape_of(env)}.")
        self.env, self.agents = env, list(getattr(env, "possible_agents", ()))
        self._limit, self.mask_key = settings.max_episode_steps, settings.action_mask
        self.playing: set[Any] = set()
        self.results: dict[Any, tuple] = {}
        if not self.agents:
            raise InputError(f"env.id {settings.id} must list its possible_agents.")
        for name in ("observation_space", "action_space"):
            first, *others = map(getattr(env, name), self.agents)
            for agent, space in zip(self.agents[1:], others, strict=True):
                if space != first:
                    raise InputError(
                        f"All agents share one policy, but in {settings.id} the {name} of {self.agents[0]!r} is "
                        f"{first}, and that of {agent!r} is {space}. Pad them to one space with a wrapper in "
                        "env.wrappers, such as SuperSuit's pad_observations_v0 or pad_action_space_v0."
                    )

    def reset(self, seed: int | None) -> None:
        check_result("reset", result := self.env.reset(seed=seed))
        obs, infos = result
        self._steps, self.playing = 0, set(self.env.agents)
        if not self.playing or not self.playing <= obs.keys() & set(self.agents):
            raise BadValue(f"reset must give an observation for each of its agents, {self.env.agents}.")
        self.results = {agent: (obs[agent], 0.0, False, False, infos.get(agent, {})) for agent in self.playing}

    def step(self, actions: dict[Any, Any]) -> None:
        """Agents that end leave `playing`, and those that the env brings in join it."""
        check_result("step", result := self.env.step(actions))
        obs, rewards, terminations, truncations, infos = result
        self._steps += 1
        late, self.results = self._steps == self._limit, {}
        for agent in actions:
            if not all(agent in given for given in result[:4]):
                raise BadValue(f"step must give an observation, a reward and both flags for {agent!r}, which acted.")
            ends = as_flag("terminated", terminations[agent]), as_flag("truncated", truncations[agent]) or late
            self.results[agent] = obs[agent], rewards[agent], *ends, infos.get(agent, {})
            if any(ends):
                self.playing.remove(agent)
        for agent in () if late else self.env.agents:
            if agent not in actions and agent in obs:
                self.results[agent] = obs[agent], 0.0, False, False, infos.get(agent, {})
                self.playing.add(agent)


class Member(gymnasium.Env):
    """One agent's view of a game that something else steps, so that the `env` options work on it as on a plain env."""

    def __init__(self, game: Game, agent: Any) -> None:
        self.game, self.agent = game, agent
        self.observation_space, self.action_space = game.env.observation_space(agent), game.env.action_space(agent)
        self.metadata, self.render_mode = getattr(game.env, "metadata", {}), getattr(game.env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, *_, info = self.game.results[self.agent]
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.game.results[self.agent]

    def render(self) -> Any:
        return self.game.env.render()

    def close(self) -> None:
        if self.agent == self.game.agents[0]:
            self.game.env.close()


class FirstMember(Member):
    """A game as a plain env, for the start-up checks and the goal functions. The other agents act at random."""

    def __init__(self, game: Game) -> None:
        super().__init__(game, game.agents[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.game.reset(seed)
        self.agent = min(self.game.playing, key=self.game.agents.index)
        self.action_space.seed(seed)
        return super().reset()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        game = self.game
        seen = {agent: game.results[agent] for agent in game.agents if agent in game.playing}
        masks = {agent: mask_in(game.mask_key, obs, info) for agent, (obs, *_, info) in seen.items()}
        game.step(
            {agent: legal_sample(self.action_space, mask) for agent, mask in masks.items()} | {self.agent: action}
        )
        return super().step(action)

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
        self.live, self.first = np.zeros(self.num_envs, bool), ByteFrames(FirstMember(self.games[0]))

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
        self.live &= ~(result[2] | result[3])
        return result
