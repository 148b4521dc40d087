"""PettingZoo's parallel envs as one vector env, with a row for each agent of each game."""

import sys
from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import call_path, shape_of
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue, as_flag, as_number, check_result
from distreplay.envs.action_mask import stays_legal
from distreplay.envs.rendering import ByteFrames
from distreplay.envs.reward_function import RewardFunction
from distreplay.envs.settings import EnvSettings, as_plugin
from distreplay.envs.vector.base import EnvFailed, StepResult
from distreplay.envs.vector.copies import Copies


def is_parallel_env(made: Any, what: str) -> bool:
    """Whether it is a PettingZoo parallel env. Raises InputError for a turn-based one."""
    if (pettingzoo := sys.modules.get("pettingzoo")) is None:
        return False
    if isinstance(made, pettingzoo.AECEnv):
        raise CannotCombine(
            f"{what} gives a turn-based (AEC) PettingZoo env, but a shared policy needs agents that act at once. Name "
            "its module's parallel_env, or return pettingzoo.utils.aec_to_parallel(env) if its turns allow that."
        )
    return isinstance(made, pettingzoo.ParallelEnv)


class Turn(NamedTuple):
    """What a game last gave one agent."""

    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Game:
    """A parallel env under `env.wrappers`, `env.reward`, `env.action_repeat` and `env.max_episode_steps`."""

    def __init__(self, env: Any, settings: EnvSettings) -> None:
        for name in ("pixels", "atari"):
            if getattr(settings, name):
                raise CannotCombine(
                    f"env.{name} gives one view of the game, but {settings.id} has several agents, which each "
                    "need their own. Remove it."
                )
        for index, wrapper in enumerate(map(as_plugin, settings.wrappers)):
            what = f"env.wrappers.{index}"
            env = call_path(wrapper.name, what, {"env": env}, wrapper.args)
            if not is_parallel_env(env, what):
                raise InputError(f"{what} {wrapper.name} must return a PettingZoo parallel env, not {shape_of(env)}.")
        self.env = env
        self.agents = list(getattr(env, "possible_agents", ()))
        _require_one_space(env, self.agents, settings.id)
        self.playing: set[Any] = set()
        self.results: dict[Any, Turn] = {}  # by agent
        self._limit = settings.own_step_limit
        self._repeat = settings.action_repeat
        self._mask_key = settings.action_mask or None
        self._parts = ActionParts(Space.of(env.action_space(self.agents[0]), "action"))
        self._own_reward = RewardFunction(settings.reward) if settings.reward else None
        self._steps = 0

    def reset(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        check_result("reset", result)
        obs, infos = result
        self._steps = 0
        self.playing = set(self.env.agents)
        if not self.playing or not self.playing <= obs.keys() & set(self.agents):
            raise BadValue(f"reset must give an observation for each of its agents, {self.env.agents}.")
        self.results = {agent: Turn(obs[agent], 0.0, False, False, infos.get(agent, {})) for agent in self.playing}

    def step(self, actions: dict[Any, Any]) -> None:
        """Play one turn. Agents that end leave `playing`, and those that the env brings in join it.

        A turn of repeated actions goes on without the agents that end. It is over for all as soon as one agent needs
        a new action: because it has just joined, or because its mask forbids the one that it holds.
        """
        self._step_once(actions, dict.fromkeys(actions, 0.0))
        for _ in range(self._repeat - 1):
            going_on = [agent for agent in actions if agent in self.playing]
            has_joiner = len(self.playing) > len(going_on)
            if not going_on or has_joiner or not all(self._may_repeat(agent, actions[agent]) for agent in going_on):
                break
            earned = {agent: self.results[agent].reward for agent in going_on}
            self._step_once({agent: actions[agent] for agent in going_on}, earned, actions.keys() - earned.keys())

    def _may_repeat(self, agent: Any, action: Any) -> bool:
        turn = self.results[agent]
        return not self._mask_key or stays_legal(self._parts, action, self._mask_key, turn.obs, turn.info)

    def _step_once(self, actions: dict[Any, Any], earned: dict[Any, float], ended: Collection[Any] = ()) -> None:
        """Step the env. `earned` are the rewards of this turn so far, and `ended` the agents that have left in it."""
        before = {agent: deepcopy(self.results[agent].obs) for agent in actions} if self._own_reward else {}
        result = self.env.step(deepcopy(actions) if self._repeat > 1 else actions)  # it may write to them
        check_result("step", result)
        obs, rewards, terminations, truncations, infos = result
        self._steps += 1
        is_late = self._steps == self._limit
        for agent, action in actions.items():
            if not all(agent in given for given in result[:4]):
                raise BadValue(f"step must give an observation, a reward and both flags for {agent!r}, which acted.")
            info = infos.get(agent, {})
            reward = rewards[agent]
            if self._own_reward:
                reward = self._own_reward(before[agent], action, obs[agent], reward, info)
            terminated = as_flag("terminated", terminations[agent])
            truncated = as_flag("truncated", truncations[agent]) or is_late
            turn = Turn(obs[agent], earned[agent] + as_number("reward", reward), terminated, truncated, info)
            if terminated or truncated:
                self.playing.remove(agent)
                if self._repeat > 1:  # the env may reuse its arrays while the others play on
                    turn = turn._replace(obs=deepcopy(turn.obs), info=deepcopy(info))
            self.results[agent] = turn
        if is_late:
            return
        for agent in self.env.agents:
            if agent not in actions and agent not in ended and agent in obs:
                self.results[agent] = Turn(obs[agent], 0.0, False, False, infos.get(agent, {}))
                self.playing.add(agent)


def _require_one_space(env: Any, agents: list[Any], env_id: str) -> None:
    if not agents:
        raise InputError(f"env.id {env_id} must list its possible_agents.")
    for name in ("observation_space", "action_space"):
        first, *others = map(getattr(env, name), agents)
        for agent, space in zip(agents[1:], others, strict=True):
            if space != first:
                raise CannotCombine(
                    f"All agents share one policy, but in {env_id} the {name} of {agents[0]!r} is "
                    f"{first}, and that of {agent!r} is {space}. Pad them to one space with a wrapper in "
                    "env.wrappers, such as SuperSuit's pad_observations_v0 or pad_action_space_v0."
                )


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
        turn = self.game.results[self.agent]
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
