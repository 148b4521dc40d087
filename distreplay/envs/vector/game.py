"""One game of a PettingZoo parallel env, played turn by turn."""

import sys
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from distreplay.core.action_masks import as_flags
from distreplay.core.actions import ActionParts
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import call_path, shape_of
from distreplay.core.readings import check_reward
from distreplay.core.spaces import Space
from distreplay.core.values import as_number, check_result
from distreplay.envs.action_mask import key_in_info, mask_in, stays_legal
from distreplay.envs.mask_methods import called_flags, team_mask_method
from distreplay.envs.reward_function import RewardFunction
from distreplay.envs.settings import EnvSettings, as_plugin
from distreplay.envs.vector.roster import Actions, Results, Roster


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


class LastStep(NamedTuple):
    """The arguments of `env.reward` for an agent's last step."""

    obs: Any
    action: Any
    next_obs: Any
    reward: Any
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
        self.results: dict[Any, Turn] = {}  # of each agent's last step
        self.newest: dict[Any, Turn] = {}  # the same, or for one that has joined since, what it begins with
        self.late: dict[Any, float] = {}  # the last turn's rewards for agents that had ended before it
        self.unearned = 0.0  # and for those that have not acted yet
        self._roster = Roster(self.agents)
        self._limit = settings.own_step_limit
        self._repeat = settings.action_repeat
        self._mask_key = settings.action_mask or None
        key = key_in_info(env.observation_space(self.agents[0]), settings)
        self._mask_method = team_mask_method(env, key) if key else None
        self._parts = ActionParts(Space.of(env.action_space(self.agents[0]), "action"))
        self._own_reward = RewardFunction(settings.reward) if settings.reward else None
        self._last_steps: dict[Any, LastStep] = {}  # under `env.reward`
        self._shown: tuple[Mapping[Any, Any], Mapping[Any, Any]] = {}, {}  # the env's newest observations and infos
        self._steps = 0
        self._cut_at = self._limit  # the step at which the present game is truncated

    @property
    def playing(self) -> set[Any]:
        return self._roster.playing

    def reset(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        check_result("reset", result)
        obs, infos = self._shown = result
        self._steps = 0
        self._cut_at = self._limit
        self._roster.begin(self.env.agents, obs)
        self.results = {}
        self.newest = {agent: self._first_turn(agent, obs, infos) for agent in self.playing}

    def step(self, actions: dict[Any, Any]) -> None:
        """Play one turn. Agents that end leave `playing`, and those that the env brings in join it.

        A turn of repeated actions goes on without the agents that end. It is over for all as soon as one agent needs
        a new action: because it has just joined, or because its mask forbids the one that it holds.
        """
        self.late = {}
        self.unearned = 0.0
        earned = dict.fromkeys(actions, 0.0)
        has_joiner = self._step_once(actions, earned)
        for _ in range(self._repeat - 1):
            going_on = {agent: action for agent, action in actions.items() if agent in self.playing}
            if not going_on or has_joiner or not all(starmap(self._may_repeat, going_on.items())):
                break
            has_joiner = self._step_once(going_on, earned)
        for agent, reward in earned.items():
            self.results[agent] = self.results[agent]._replace(reward=reward + self.late.pop(agent, 0.0))

    def shorten(self, steps: int) -> None:
        """Truncate the present game after that many of the env's steps, unless its limit comes sooner."""
        self._cut_at = min(steps, self._limit or steps)

    def may_pay_late(self, agent: Any) -> bool:
        """Whether an agent has ended, and the game goes on without it."""
        return bool(self.playing) and agent in self.results and agent not in self.playing

    def _may_repeat(self, agent: Any, action: Any) -> bool:
        turn = self.newest[agent]
        return not self._mask_key or stays_legal(self._parts, action, self._mask_key, turn.obs, turn.info)

    def _step_once(self, actions: dict[Any, Any], earned: dict[Any, float]) -> bool:
        """Step the env, and add to what those that act have `earned` in this turn. Returns whether any agent joins."""
        before = {agent: deepcopy(self.newest[agent].obs) for agent in actions} if self._own_reward else {}
        given = deepcopy(actions) if self._repeat > 1 else actions  # the env may write to them
        result = self.env.step(Actions(given, self._roster.listed, self._filler))
        check_result("step", result)
        results = Results(*result)
        self._shown = results.obs, results.infos
        self._steps += 1
        self._roster.read(self.env.agents)
        is_late = self._steps == self._cut_at
        for agent, action in actions.items():
            turn = self.results[agent] = self.newest[agent] = self._turn(agent, results, is_late)
            reward = results.rewards.get(agent, 0.0)
            if self._own_reward:
                self._last_steps[agent] = LastStep(before[agent], action, turn.obs, reward, turn.info)
                reward = self._own_reward(*self._last_steps[agent])
            earned[agent] += as_number("reward", reward)
        for agent, reward in results.rewards.items():
            if agent not in actions and np.any(reward):
                self._pay_idle(agent, reward)
        joining = () if is_late else self._roster.admit(actions, results)
        for agent in joining:
            self.newest[agent] = self._first_turn(agent, results.obs, results.infos)
        return bool(joining)

    def _first_turn(self, agent: Any, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Turn:
        return Turn(obs[agent], 0.0, False, False, self._info(agent, infos, False))

    def _turn(self, agent: Any, results: Results, is_late: bool) -> Turn:
        """What an agent that has acted gets, but for its reward."""
        terminated, truncated = self._roster.ends(agent, results, is_late)
        has_ended = terminated or truncated
        obs = results.obs.get(agent, self.newest[agent].obs)
        turn = Turn(obs, 0.0, terminated, truncated, self._info(agent, results.infos, has_ended))
        is_read_later = has_ended and (self._repeat > 1 or self._own_reward)
        return deepcopy(turn) if is_read_later else turn  # the env may reuse its arrays while the others play on

    def _info(self, agent: Any, infos: Mapping[Any, Any], has_ended: bool) -> dict[Any, Any]:
        info = infos.get(agent, {})
        if not self._mask_method:
            return info
        return {**info, self._mask_key: called_flags(partial(self._mask_method, agent), self._parts, has_ended)}

    def _pay_idle(self, agent: Any, reward: Any) -> None:
        """Count a reward for an agent that did not act. It belongs to that agent's last step, if it has had one."""
        has_acted = agent in self.results
        if self._own_reward and not has_acted:  # there is no step for the function to judge
            return
        if self._own_reward:
            last = self._last_steps[agent]
            self._last_steps[agent] = last._replace(reward=last.reward + reward)
            reward = self._own_reward(*self._last_steps[agent]) - self._own_reward(*last)
        reward = as_number("reward", reward)
        check_reward(reward)
        if has_acted:
            self.late[agent] = self.late.get(agent, 0.0) + reward
        else:
            self.unearned += reward

    def _filler(self, agent: Any) -> Any:
        """An action for a listed agent that is out of play: the first that any mask of its allows."""
        parts = self._parts
        action = parts.leaf.as_actions(np.clip(0.0, parts.leaf.low, parts.leaf.high)).reshape(1, -1)
        obs, infos = self._shown
        action_mask = mask_in(self._mask_key or False, obs.get(agent), self._info(agent, infos, True))
        if action_mask is not None:
            places, exists = parts.grid
            legal = as_flags("The action mask", action_mask, parts)[places] * exists
            action[0, parts.choice_columns] = parts.firsts + legal.argmax(1)
        return parts.for_env(action.reshape(parts.leaf.shape))


def _require_one_space(env: Any, agents: list[Any], env_id: str) -> None:
    if not agents:
        raise InputError(f"env.id {env_id} must list its possible_agents once it is built: all that may ever play.")
    for name in ("observation_space", "action_space"):
        first, *others = map(getattr(env, name), agents)
        for agent, space in zip(agents[1:], others, strict=True):
            if space != first:
                raise CannotCombine(
                    f"All agents share one policy, but in {env_id} the {name} of {agents[0]!r} is "
                    f"{first}, and that of {agent!r} is {space}. Pad them to one space with a wrapper in "
                    "env.wrappers, such as SuperSuit's pad_observations_v0 or pad_action_space_v0."
                )
