"""Watching the games of a native vector env: beneath vector wrappers, its copies' wrappers, and its own options."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from distreplay.core.errors import InputError
from distreplay.core.readings import LIMIT
from distreplay.core.values import BadValue, as_shape
from distreplay.envs.checked import lift_step_limits, own_wrappers
from distreplay.envs.games.tally import TALLY, ReadTallies, speak_of_lives
from distreplay.envs.games.watchers import watch

ASKED = "distreplay_asked"  # the attribute in which `watchable` leaves the arguments that a vector env was asked for
_BUILDING = threading.RLock()

Change = Callable[[tuple, dict[str, Any]], tuple[tuple, dict[str, Any]]]  # of a constructor's arguments


class VectorWatcher:
    """Keeps a `TALLY` for each env of `stack[0]`, as `Watcher` does for one. The other layers are its wrappers."""

    def __init__(self, stack: list[Any], mode: AutoresetMode, whole_games: bool) -> None:
        """`mode` is taken if the env names none."""
        base = stack[0]
        self._stack = stack
        self._whole_games = whole_games
        self._mode = AutoresetMode(base.metadata.get("autoreset_mode", mode))
        self._tallies = np.zeros(stack[-1].num_envs, TALLY)
        self._ended = np.zeros(len(self._tallies), bool)  # in the last step, and not reset since
        self._newest: Any = None, {}  # the last observations and info
        self._inner_step = base.step
        self._inner_reset = base.reset
        base.step = self._step
        base.reset = self._reset

    def read(self, games: np.ndarray) -> np.ndarray:
        tallies = self._tallies[games]
        tallies["has_lives"] = speak_of_lives(self._stack, self._newest[1])
        return tallies

    def _reset(self, **kwargs: Any) -> Any:
        options = kwargs.get("options") or {}
        rows = np.ones_like(self._ended)
        if "reset_mask" in options:
            rows = np.array(options["reset_mask"])
            early = rows & ~self._ended
            if self._whole_games and early.any() and speak_of_lives(self._stack, self._newest[1]):
                self._restart(early, over=False, held=True)
                rows &= ~early
                if not rows.any():
                    return self._newest
                kwargs["options"] = {**options, "reset_mask": rows.copy()}
        self._restart(rows & ~self._ended, over=False)
        self._ended &= ~rows
        result = self._inner_reset(**kwargs)
        with contextlib.suppress(TypeError, ValueError):
            obs, info = result
            self._newest = obs, info
        return result

    def _step(self, actions: Any) -> Any:
        result = self._inner_step(actions)
        try:
            obs, reward, terminated, truncated, info = result
            self._newest = obs, info
            if isinstance(info, Mapping) and "final_observation" in info:  # whatever mode it names
                self._mode = AutoresetMode.SAME_STEP
            flags = self._column(terminated), self._column(truncated)
            self._count(self._column(reward), flags[0].astype(bool), flags[1].astype(bool), info)
        except (BadValue, TypeError, ValueError):  # a wrapper gives it the usual form, or the run stops
            self._tallies["score"] = np.nan
            self._tallies["over"] = True
        return result

    def _count(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: Any) -> None:
        self._pay(reward)
        self._end(terminated | truncated)

    def _pay(self, reward: np.ndarray) -> None:
        counts = np.abs(reward) < LIMIT
        if self._mode is AutoresetMode.NEXT_STEP:
            counts &= ~self._ended
        self._tallies["score"] += np.where(counts, reward, 0)

    def _end(self, over: np.ndarray) -> None:
        self._restart(over, over=True)
        self._ended = np.zeros_like(over) if self._mode is AutoresetMode.SAME_STEP else over

    def _restart(self, rows: np.ndarray, over: bool, held: bool = False) -> None:
        if not rows.any():
            return
        tallies = self._tallies
        tallies["restarts"][rows] += 1
        tallies["last_score"][rows] = tallies["score"][rows]
        tallies["last_over"][rows] = over
        tallies["held"][rows] = held
        if not held:
            tallies["score"][rows] = 0

    def _column(self, values: Any) -> np.ndarray:
        return as_shape("", values, (), self._ended.shape)


class _PoolWatcher(VectorWatcher):
    """Of EnvPool's Atari, whose info has the reward and the end that `reward_clip` and `episodic_life` hide."""

    def _count(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: Any) -> None:
        self._pay(info["reward"])
        self._end(info["terminated"].astype(bool) | truncated)


class _AleWatcher(VectorWatcher):
    """Of ALE's vector env, as `_ale_arguments` builds it. Rewards are clipped here, if the user asked for that."""

    def __init__(self, stack: list[Any], mode: AutoresetMode, whole_games: bool) -> None:
        super().__init__(stack, mode, whole_games)
        asked = getattr(stack[0], ASKED)
        self._clips = asked.get("reward_clipping", False)
        self._restarts_at_life = asked.get("episodic_life", False)
        self._ends_at_life = self._restarts_at_life or asked.get("life_loss_info", False)

    def _step(self, actions: Any) -> Any:
        self._before = self._newest[1]
        obs, reward, terminated, truncated, info = super()._step(actions)
        return obs, np.clip(reward, -1, 1) if self._clips else reward, terminated, truncated, info

    def _count(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: Any) -> None:
        self._pay(reward)
        lives = self._before["lives"]
        if self._restarts_at_life and not self._whole_games:  # under same-step autoreset, the info is the next game's
            lost_life = terminated & (lives > 1)
            self._end((terminated | truncated) & ~lost_life)
            self._restart(lost_life, over=False)
            return
        lost_life = terminated & (info["lives"] > 0) & (info["lives"] < lives) & self._ends_at_life
        began = info["episode_frame_number"] < self._before["episode_frame_number"]
        self._restart(began & ~self._ended & ~terminated & ~truncated, over=True)  # as its last life seemed to be none
        self._end((terminated | truncated) & ~lost_life)
        if self._restarts_at_life:
            self._restart(lost_life, over=False, held=True)


@contextlib.contextmanager
def watchable(whole_games: bool, lifts_limits: bool) -> Iterator[None]:
    """Inside, the vector envs that hide their games are built so that `watch_vector` can follow them.

    A user's factory may build them, and afterwards ALE's options and the copies in other processes are out of reach.
    With `lifts_limits`, copies lose their time limits.
    """

    def copies(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        makers = args[0] if args else kwargs.pop("env_fns")
        return ([partial(_copy, make, whole_games, lifts_limits) for make in makers], *args[1:]), kwargs

    with _BUILDING, contextlib.ExitStack() as changes:
        changes.enter_context(_built_with(SyncVectorEnv, copies))
        changes.enter_context(_built_with(AsyncVectorEnv, copies))
        if ale := _ale_class():
            changes.enter_context(_built_with(ale, partial(_ale_arguments, whole_games)))
        yield


def is_unwatchable(env: VectorEnv) -> bool:
    """Whether it is ALE's, and was imported only while it was built."""
    base = vector_layers(env)[0]
    ale = _ale_class()
    return ale is not None and isinstance(base, ale) and not hasattr(base, ASKED)


def watch_vector(env: VectorEnv, mode: AutoresetMode, whole_games: bool) -> ReadTallies | None:
    """Watch an env that was built inside `watchable`. Returns None if its rewards and ends are its own anyway."""
    stack = vector_layers(env)
    task = next((depth for depth, layer in enumerate(stack) if hasattr(layer, "compute_reward")), 0)
    base = stack[0]
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv) and hasattr(base, ASKED):
        if not task or all(base.call("has_wrapper_attr", "compute_reward")):
            return _watch_copies(base) if len(stack) > 1 or any(base.get_attr("has_own_wrappers")) else None
    elif hasattr(base, ASKED):
        return _AleWatcher(stack, mode, whole_games).read
    elif isinstance(config := getattr(base, "config", None), Mapping) and config.keys() >= {
        "episodic_life",
        "base_path",
    }:
        if "reward_clip" in config:
            return _PoolWatcher(stack, mode, whole_games).read
        if config["episodic_life"]:
            raise InputError("With episodic_life, EnvPool's ViZDoom does not say when a game is over. Turn that off.")
    return VectorWatcher(stack[task:], mode, whole_games).read if len(stack) > task + 1 else None


def vector_layers(env: VectorEnv) -> list[Any]:
    """List a vector env and then its wrappers, from the inside out."""
    return [*vector_layers(env.env), env] if isinstance(env, VectorWrapper) else [env]


def _watch_copies(base: SyncVectorEnv | AsyncVectorEnv) -> ReadTallies:
    base.call("begin_watching")
    if isinstance(base, AsyncVectorEnv):
        return lambda games: np.array(list(base.call("own_tally")), TALLY)[games]
    tallies = [copy.get_wrapper_attr("own_tally") for copy in base.envs]
    return lambda games: np.array([tallies[game]() for game in games.tolist()], TALLY)


def _copy(make: Callable[[], gymnasium.Env], whole_games: bool, lifts_limits: bool) -> gymnasium.Env:
    """Build a copy, with the attributes through which its vector env's `call` can have it watched."""
    env: Any = make()
    if lifts_limits:
        lift_step_limits(env)
    env.has_own_wrappers = bool(own_wrappers(env))
    env.begin_watching = partial(_begin_watching, env, whole_games)
    return env


def _begin_watching(env: Any, whole_games: bool) -> None:
    env.own_tally = watch(env, whole_games).tally


def _ale_class() -> type | None:
    return getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", None)


def _ale_arguments(whole_games: bool, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """ALE gives no raw reward beside a clipped one, and its `episodic_life` begins a new game at each lost life."""
    kwargs["reward_clipping"] = False
    if whole_games and kwargs.pop("episodic_life", False):
        kwargs["life_loss_info"] = True
    return args, kwargs


@contextlib.contextmanager
def _built_with(kind: Any, change: Change) -> Iterator[None]:
    """Inside, `change` alters the arguments with which this thread builds a class."""
    plain = kind.__init__
    thread = threading.get_ident()

    @wraps(plain)
    def changed(self: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            setattr(self, ASKED, dict(kwargs))
            args, kwargs = change(args, kwargs)
        plain(self, *args, **kwargs)

    kind.__init__ = changed
    try:
        yield
    finally:
        kind.__init__ = plain
