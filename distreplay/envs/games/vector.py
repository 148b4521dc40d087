"""Building a native vector env so that its own games can be watched."""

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
from distreplay.core.tally import TALLY, ReadTallies
from distreplay.envs.checked import layers, lift_step_limits, own_wrappers
from distreplay.envs.games.vector_watchers import AleWatcher, PoolWatcher, VectorWatcher, ale_arguments
from distreplay.envs.games.watchers import watch
from distreplay.envs.vector.native import Native

ASKED = "distreplay_asked"  # the attribute in which `_watchable` leaves the arguments that a vector env was asked for
_BUILDING = threading.RLock()

Change = Callable[[tuple, dict[str, Any]], tuple[tuple, dict[str, Any]]]  # of a constructor's arguments


def watched(make: Callable[[], Native], whole_games: bool, lifts_limits: bool) -> Native:
    """Build a vector env, with `tallies` if its rewards or ends may be other than its games'.

    With `lifts_limits`, the copies in a `SyncVectorEnv` or an `AsyncVectorEnv` lose their time limits.
    """
    had_ale = _ale_class() is not None
    with _watchable(whole_games, lifts_limits):
        native = make()
    if not had_ale and _is_ale(vector_layers(native.env)[0]):  # a factory has only just imported it
        native.close()
        return watched(make, whole_games, lifts_limits)
    native.plays_in_resets = _is_ale(vector_layers(native.env)[0])  # after a lost life
    try:
        native.tallies = _watch(vector_layers(native.env), native.metadata["autoreset_mode"], whole_games)
    except BaseException:
        native.close()
        raise
    return native


def vector_layers(env: VectorEnv) -> list[Any]:
    """List a vector env and then its wrappers, from the inside out."""
    return [*vector_layers(env.env), env] if isinstance(env, VectorWrapper) else [env]


@contextlib.contextmanager
def _watchable(whole_games: bool, lifts_limits: bool) -> Iterator[None]:
    """Inside, the vector envs that hide their games are built so that `_watch` can follow them.

    A user's factory may build them, and afterwards ALE's options and the copies in other processes are out of reach.
    """

    def copies(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        makers = args[0] if args else kwargs.pop("env_fns")
        return ([partial(_copy, make, whole_games, lifts_limits) for make in makers], *args[1:]), kwargs

    with _BUILDING, contextlib.ExitStack() as changes:
        changes.enter_context(_built_with(SyncVectorEnv, copies))
        changes.enter_context(_built_with(AsyncVectorEnv, copies))
        if ale := _ale_class():
            changes.enter_context(_built_with(ale, partial(ale_arguments, whole_games)))
        yield


def _watch(stack: list[Any], mode: AutoresetMode, whole_games: bool) -> ReadTallies | None:
    base = stack[0]
    task = next((depth for depth, layer in enumerate(stack) if hasattr(layer, "compute_reward")), 0)
    if _is_ale(base):
        if not hasattr(base, ASKED):
            raise InputError("ALE's vector env was built before its factory was called. Build it in the factory.")
        return AleWatcher(stack, mode, whole_games, getattr(base, ASKED)).read
    if hasattr(base, ASKED) and (not task or all(base.call("has_wrapper_attr", "compute_reward"))):
        return _watch_copies(base) if len(stack) > 1 or any(base.get_attr("has_own_wrappers")) else None
    options = getattr(base, "config", None)
    if isinstance(options, Mapping) and options.keys() >= {"base_path", "episodic_life"}:  # EnvPool's
        if "reward_clip" in options:
            return PoolWatcher(stack, mode, whole_games).read
        if options["episodic_life"]:
            raise InputError("With episodic_life, EnvPool's ViZDoom does not say when a game is over. Turn that off.")
    return VectorWatcher(stack[task:], mode, whole_games).read if len(stack) > task + 1 else None


def _watch_copies(base: SyncVectorEnv | AsyncVectorEnv) -> ReadTallies:
    base.call("begin_watching")
    if isinstance(base, AsyncVectorEnv):
        return lambda games: np.array(list(base.call("own_tally")), TALLY)[games]
    tallies = [copy.get_wrapper_attr("own_tally") for copy in base.envs]
    return lambda games: np.array([tallies[game]() for game in games.tolist()], TALLY)


def _copy(make: Callable[[], gymnasium.Env], whole_games: bool, lifts_limits: bool) -> gymnasium.Env:
    """Build a copy, with the attributes through which its vector env's `call` can reach and watch it."""
    env: Any = make()
    if lifts_limits:
        lift_step_limits(env)
    env.has_own_wrappers = bool(own_wrappers(env))
    env.begin_watching = partial(_begin_watching, env, whole_games)
    env.with_layers = partial(_with_layers, env)
    return env


def _with_layers(env: gymnasium.Env, function: Callable[..., Any], *args: Any) -> Any:
    return function(layers(env)[::-1], *args)


def _begin_watching(env: Any, whole_games: bool) -> None:
    env.own_tally = watch(env, whole_games).tally


def _ale_class() -> type | None:
    return getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", None)


def _is_ale(env: VectorEnv) -> bool:
    ale = _ale_class()
    return ale is not None and isinstance(env, ale)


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
