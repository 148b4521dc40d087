"""Watching the steps and resets of one env beneath its wrappers."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from distreplay.core.readings import LIMIT
from distreplay.core.tally import TALLY, speak_of_lives
from distreplay.core.values import BadValue, as_shape
from distreplay.envs.checked import layers, own_wrappers
from distreplay.envs.games.interception import intercept
from distreplay.envs.vector.roster import Actions, Results

# The layers of PettingZoo's own envs, which change no reward.
_STANDARD = {
    "aec_to_parallel_wrapper",
    "AssertOutOfBoundsWrapper",
    "CaptureStdoutWrapper",
    "ClipOutOfBoundsWrapper",
    "OrderEnforcingWrapper",
}


class Watcher:
    """Keeps the `TALLY` of `inner`, which is one of the layers in `stack`. The last of those is the outermost.

    It replaces methods and adds no layer, as wrappers often read the attributes of the env directly inside them.

    A reset with a seed always begins a new game. With `whole_games`, an env with lives is reset in no other way while
    its game goes on: the wrappers get its last observation instead.
    """

    def __init__(self, stack: Sequence[Any], inner: Any, whole_games: bool) -> None:
        self._stack = stack
        self._inner = inner
        self._outer = stack[-1]
        self.whole_games = whole_games
        self._score = math.nan  # until the first step, as a wrapper may go around `step`
        self._is_new = True
        self._over = True
        self._restarts = 0
        self._last = math.nan, True
        self._held = False
        self._newest: Any = None, {}  # the observation and info of the last step
        self._first_info: Mapping[Any, Any] = {}  # of the last reset
        self._resetting = False  # inside the wrappers' reset
        self._restarted = False  # in that reset
        self._may_hold = False
        self._giving_up = False
        self._inner_step = inner.step
        self._inner_reset = inner.reset
        intercept(inner, step=self._step, reset=self._reset)
        self._outer_reset = self._outer.reset
        intercept(self._outer, reset=self._begin_episode)

    def tally(self) -> tuple:
        ended_by_itself = self._last[1] if self._is_new else self._over
        has_lives = not ended_by_itself and self._has_lives()  # which is slow, and matters only then
        return self._score, self._over, self._restarts, *self._last, self._held, has_lives

    def _begin_episode(self, **arguments: Any) -> Any:
        has_seed = arguments.get("seed") is not None
        self._may_hold = self.whole_games and not has_seed
        result = self._reset_wrappers(arguments)
        if not has_seed or self._restarted or self._over:
            return result
        # A wrapper that resets only after the last life has gone on with the old game. So it is shown an end.
        self._giving_up = True
        try:
            self._outer.step(self._any_action())
        finally:
            self._giving_up = False
        return self._reset_wrappers(arguments)

    def _reset_wrappers(self, arguments: dict[str, Any]) -> Any:
        self._restarted = False
        self._resetting = True
        try:
            return self._outer_reset(**arguments)
        finally:
            self._resetting = False

    def _reset(self, *args: Any, **kwargs: Any) -> Any:
        """A reset within a wrapper's step is no restart: that wrapper's episode is scored as one game."""
        if self._resetting:
            if not self._restarted:
                self._restarts += 1
                self._last = self._score, self._over
                self._held = self._may_hold and not self._over and self._has_lives()
                if self._held:
                    obs, info = self._newest
                    return obs, {**self._first_info, **info}
            self._restarted = True
            self._score = math.nan
            self._is_new = True
        self._over = False
        result = self._inner_reset(*args, **kwargs)
        self._note_reset(result)
        return result

    def _note_reset(self, result: Any) -> None:
        with contextlib.suppress(TypeError, ValueError):  # a wrapper mends it, or the run stops
            _, info = result
            self._first_info = dict(info)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        if self._giving_up:
            return self._last_step()
        result = self._inner_step(*args, **kwargs)
        if self._is_new:
            self._is_new = False
            self._score = 0.0
        try:
            self._count(result)
        except (BadValue, AttributeError, RuntimeError, TypeError, ValueError):  # a wrapper mends it, or the run stops
            self._score = math.nan
            self._over = True
        return result

    def _has_lives(self) -> bool:
        return speak_of_lives(self._stack, self._newest[1])

    def _count(self, result: Any) -> None:
        obs, reward, terminated, truncated, info = result
        self._newest = obs, info
        self._score += _sound(reward)
        self._over = bool(terminated or truncated)

    def _any_action(self) -> Any:
        return self._outer.action_space.sample()

    def _last_step(self) -> Any:
        obs, info = self._newest
        return obs, 0.0, True, False, info


class _TeamWatcher(Watcher):
    """Of one of PettingZoo's parallel envs. Agents that a wrapper plays itself, such as opponents, do not count."""

    def __init__(self, stack: Sequence[Any], inner: Any, whole_games: bool) -> None:
        super().__init__(stack, inner, whole_games)
        team = set(self._outer.possible_agents)
        everyone = set(inner.possible_agents)
        self._others = everyone - team if team < everyone else set()
        self._ended: set[Any] = set()  # which may stay listed

    def _note_reset(self, result: Any) -> None:
        super()._note_reset(result)
        self._ended = set()

    def _step(self, actions: Any, *args: Any, **kwargs: Any) -> Any:
        if self._ended and type(actions) is dict:  # a wrapper's new dict has none for the env to look up
            actions = Actions(actions, self._ended, lambda agent: self._inner.action_space(agent).sample())
        return super()._step(actions, *args, **kwargs)

    def _pay(self, rewards: Mapping[Any, Any]) -> None:
        self._score += sum(_sound(reward) for agent, reward in rewards.items() if agent not in self._others)

    def _has_lives(self) -> bool:
        return speak_of_lives(self._stack, next(iter(self._newest[1].values()), None))

    def _count(self, result: Any) -> None:
        results = Results(*result)
        self._newest = results.obs, results.infos
        self._pay(results.rewards)
        listed = set(self._inner.agents) - self._others
        self._ended.update(agent for agent in listed if any(results.flags(agent)) or agent not in results.obs)
        self._over = listed <= self._ended

    def _any_action(self) -> Any:
        return {agent: self._outer.action_space(agent).sample() for agent in self._outer.agents}

    def _last_step(self) -> Any:
        obs, infos = self._newest
        return obs, dict.fromkeys(obs, 0.0), dict.fromkeys(obs, True), dict.fromkeys(obs, False), infos


class _TurnWatcher(_TeamWatcher):
    """Of one of PettingZoo's turn-based envs, inside `aec_to_parallel`. Its games end where its wrappers say."""

    def _count(self, result: Any) -> None:
        self._pay(self._inner.rewards)
        self._over = True


def watch(env: gymnasium.Env, whole_games: bool) -> Watcher:
    """Watch the task in a plain env: the env with what `gymnasium.make` adds, and any wrapper that gives it goals."""
    stack = layers(env)
    own = own_wrappers(env)
    task = next((depth for depth, layer in enumerate(stack) if hasattr(layer, "compute_reward")), 0)
    beneath = (stack[depth - 1] for depth in range(task + 1, len(stack)) if stack[depth] in own)
    return Watcher(stack, next(beneath, env), whole_games)


def watch_team(env: Any, whole_games: bool) -> Watcher | None:
    """Watch a parallel env, if it has wrappers of the user's. One that regroups its agents is part of the task."""
    stack = team_layers(env)
    team = set(env.possible_agents)
    while len(stack[0].possible_agents) != len(team) and not team.issubset(stack[0].possible_agents):
        del stack[0]
    if all(type(layer).__name__ in _STANDARD for layer in stack[1:]):
        return None
    kind = _TurnWatcher if hasattr(type(stack[0]), "agent_iter") else _TeamWatcher
    return kind(stack, stack[0], whole_games)


def team_layers(env: Any) -> list[Any]:
    """List a PettingZoo env and then its wrappers, from the inside out."""
    held: Mapping[str, Any] = vars(env)
    inner = held.get("aec_env", held.get("env"))
    return [*team_layers(inner), env] if hasattr(inner, "possible_agents") and hasattr(inner, "unwrapped") else [env]


class Reader:
    """The `ReadTallies` of some games, which each have a watcher."""

    def __init__(self, watchers: Sequence[Watcher]) -> None:
        self._watchers = watchers

    def __call__(self, games: np.ndarray) -> np.ndarray:
        return np.array([self._watchers[game].tally() for game in games.tolist()], TALLY)

    def set_whole_games(self, whole_games: bool) -> None:
        for watcher in self._watchers:
            watcher.whole_games = whole_games


def _sound(reward: Any) -> float:
    """An absurd reward counts as 0, as does a NaN that a wrapper mends."""
    number = float(reward if isinstance(reward, float | int) else as_shape("reward", reward, ()))
    return number if abs(number) < LIMIT else 0.0
