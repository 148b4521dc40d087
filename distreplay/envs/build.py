"""Building an env from its settings, in this process or in another."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import gymnasium
from gymnasium.envs.registration import load_env_creator

from distreplay.core.errors import InputError
from distreplay.core.imports import as_arguments, described, shape_of
from distreplay.core.validation import suggestion
from distreplay.envs.attributes import Attributes
from distreplay.envs.checked import is_implemented, layers, lift_step_limits
from distreplay.envs.described import stand_in
from distreplay.envs.games.vector import watched
from distreplay.envs.games.watchers import Reader, team_layers, watch, watch_team
from distreplay.envs.randomness import env_seed
from distreplay.envs.registry import find_env, find_vector_env, install_advice, load_module
from distreplay.envs.rendering import ByteFrames, use_headless_defaults
from distreplay.envs.schedule import last_levels, ramps_of
from distreplay.envs.settings import EnvSettings
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed
from distreplay.envs.vector.build import check_options, make_native, takes, with_options
from distreplay.envs.vector.copies import Copies
from distreplay.envs.vector.game import Game, is_parallel_env
from distreplay.envs.vector.native import FirstEnv, Native
from distreplay.envs.vector.teams import FirstMember, Member, Teams
from distreplay.envs.wrappers import before_options, with_plugins, wrap


class GivesVectorEnv(InputError):
    """What was built as a plain env turned out to be a vector env."""


class _GivesParallelEnv(Exception):
    """What was built as a plain env turned out to be PettingZoo's. An exclusive one is kept as `made`."""

    def __init__(self, made: Any = None) -> None:
        self.made = made


class OuterLayer(Protocol):
    """Goes around the envs of a factory, outside all of the `env` options."""

    @property
    def renders(self) -> bool:
        """Whether it needs every env to draw frames."""

    def __call__(self, env: CheckedVectorEnv) -> CheckedVectorEnv: ...


class EnvFactory:
    """Builds envs from their settings. It can be cloudpickled, even for an env that only this process registered.

    It never changes. What only a built env can tell is in `EnvDescription`.
    """

    def __init__(self, settings: EnvSettings, outer_layer: OuterLayer | None = None) -> None:
        use_headless_defaults()
        self.settings = settings
        self.outer_layer = outer_layer
        self.whole_games = False
        vector = settings.vector or settings.is_simulator
        find = find_vector_env if vector else find_env
        self.spec, self._modules = (stand_in(settings.spaces), []) if settings.spaces else find(settings.id)
        self.is_native = vector and self.spec.vector_entry_point is not None  # or else it runs as copies
        if self.is_native:
            check_options(settings)

    def __call__(self, render: bool = False, bare: bool = False) -> gymnasium.Env:
        """Build a plain env under the `env` options. A native vector env or a team comes only from `vector`.

        With `bare`, it lacks the two wrappers by which Gymnasium checks an env's first calls, which slow every step.
        """
        with self._missing_packages():
            env = self._plain(render or self.settings.pixels, bare)
            try:
                return self._with_options(env, self.settings)
            except BaseException:
                env.close()
                raise

    def with_options(self, **options: Any) -> Self:
        """Return a factory of the same env with other `env` options, such as `action_mask`."""
        changed = copy.copy(self)
        changed.settings = replace(self.settings, **options)
        return changed

    def for_whole_games(self) -> Self:
        """Return a factory of envs that play each game out, even where training begins a new one at a lost life."""
        changed = copy.copy(self)
        changed.whole_games = True
        return changed

    def vector(
        self, count: int, rendered: int = 0, info: Collection[str] | None = (), threads: int = 1, is_team: bool = False
    ) -> CheckedVectorEnv:
        """Build `count` envs, of which the first `rendered` draw frames. Steps give the named `info`; None: all.

        A team is found by building it as a plain env first, unless `is_team` says so already.
        """
        if self.settings.pixels or (self.outer_layer and self.outer_layer.renders):
            rendered = count
        env: CheckedVectorEnv
        if self.is_native:
            env = self._native(count, rendered, threads)
        elif is_team:
            env = self._teams(count, rendered, info)
        else:
            env = self._copies(count, rendered, info)
        try:
            with self._missing_packages():
                if isinstance(env, Native):
                    env = self._native_with_options(env)
                return self.outer_layer(env) if self.outer_layer else env
        except BaseException:
            env.close()
            raise

    def spare(self, seed: int) -> gymnasium.Env:
        """Build an env whose methods can be called, with none of the `env` options, and reset it.

        Scheduled attributes are at their last levels.
        """
        env = self._without_options()
        if self.settings.schedule:
            _attributes(env, self.spec.id).set(ramps_of(last_levels(self.settings.schedule)))
        env.reset(seed=env_seed(seed))
        return env

    def _without_options(self) -> gymnasium.Env:
        if self.is_native:
            return FirstEnv(self._native(1, 0, 1))
        with self._missing_packages():
            try:
                return self._plain(render=False, bare=False)
            except _GivesParallelEnv:
                return FirstMember(self._game(render=False))

    def _native(self, count: int, rendered: int, threads: int) -> Native:
        with self._missing_packages():
            self._import_modules()
            entry: Any = self.spec.vector_entry_point
            if isinstance(entry, str):
                load_module(entry.partition(":")[0], self.settings.id)
                entry = load_env_creator(entry)
            has_other_limit = self.settings.max_episode_steps is not None and not takes(entry, "max_episode_steps")
            make = partial(make_native, self.spec, self.settings, count, rendered, threads)
            return watched(make, self.whole_games, lifts_limits=has_other_limit)

    def _copies(self, count: int, rendered: int, info: Collection[str] | None) -> Copies:
        try:
            copies = Copies(lambda index: self(index < rendered, bare=index >= rendered), count, info)
        except EnvFailed as failed:
            if not isinstance(failed.__cause__, _GivesParallelEnv):
                raise
            return self._teams(count, rendered, info, failed.__cause__.made)
        if copies.has_wrappers:
            copies.tallies = Reader([watch(before_options(env)[-1], self.whole_games) for env in copies.envs])
        return copies

    def _teams(self, count: int, rendered: int, info: Collection[str] | None, made: Any = None) -> Teams:
        def game(index: int) -> Game:
            return self._game(index < rendered) if made is None else Game(made, self.settings)

        teams = Teams(game, self._member, count, info)
        if watchers := [watcher for game in teams.games if (watcher := watch_team(game.env, self.whole_games))]:
            teams.tallies = Reader(watchers)
        return teams

    def _with_options(self, env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
        return wrap(ByteFrames(env) if env.render_mode == "rgb_array" else env, settings)

    def _native_with_options(self, env: Native) -> CheckedVectorEnv:
        return with_options(env, self.settings)

    def _game(self, render: bool) -> Game:
        creator = self._creator()
        kwargs = {**self.spec.kwargs, **as_arguments(self.settings.kwargs, "env.kwargs")}
        drawn = {"render_mode": "rgb_array"} if render and takes(creator, "render_mode") else {}
        return Game(creator(**drawn | kwargs), self.settings)

    def _member(self, member: Member) -> gymnasium.Env:
        left_by_the_game = replace(self.settings, max_episode_steps=None, action_repeat=1)
        return self._with_options(member, left_by_the_game)

    def _plain(self, render: bool, bare: bool) -> gymnasium.Env:
        creator = self._creator()
        kwargs = {**self.spec.kwargs, **as_arguments(self.settings.kwargs, "env.kwargs")}
        if self.settings.atari:
            if not hasattr(creator, "get_action_meanings") and inspect.isclass(creator):
                raise InputError(f"env.atari is on, but {self.spec.id} is not an Atari game. Turn it off.")
            kwargs["frameskip"] = 1
        if render and "render_mode" not in self.settings.kwargs and self._has_rgb(creator, kwargs):
            kwargs["render_mode"] = "rgb_array"
        env = self._make(creator, kwargs, bare)
        if self.settings.max_episode_steps is not None:
            lift_step_limits(env)
        return with_plugins(env, self.settings)

    def _import_modules(self) -> None:
        use_headless_defaults()
        for module in self._modules:
            load_module(module, self.settings.id)

    def _creator(self) -> Callable[..., Any]:
        self._import_modules()
        entry = self.spec.entry_point
        if entry is None and self.spec.vector_entry_point:
            raise InputError(f"env.id {self.settings.id!r} is registered only as a vector env. Set env.vector=true.")
        if entry is None:
            raise InputError(f"env.id {self.settings.id!r} is registered without an entry_point. Give it one.")
        if not isinstance(entry, str):
            return entry
        load_module(entry.partition(":")[0], self.settings.id)
        return load_env_creator(entry)

    def _has_rgb(self, creator: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
        if not takes(creator, "render_mode"):
            return False
        if not isinstance(metadata := getattr(creator, "metadata", None), dict):
            if self.settings.is_exclusive:
                return True
            with self._make(creator, kwargs) as env:  # a function tells only through what it builds
                metadata = env.metadata
        return "rgb_array" in (metadata or {}).get("render_modes", ())

    def _make(self, creator: Callable[..., Any], kwargs: dict[str, Any], bare: bool = False) -> gymnasium.Env:
        spec = replace(self.spec, disable_env_checker=True, order_enforce=False) if bare else self.spec
        limit = self.spec.max_episode_steps if self.settings.max_episode_steps is None else None
        if self.settings.is_exclusive:  # it is built once, even if it turns out to be of another kind
            made = self._call(creator, copy.deepcopy(kwargs))
            spec = replace(spec, entry_point=lambda **_: made)
        try:
            return gymnasium.make(replace(spec, kwargs=kwargs, max_episode_steps=limit))
        except TypeError as error:
            failure = error
        # Gymnasium raises that for wrong arguments, and for a result that is not an env. A direct call tells which.
        if not self.settings.is_exclusive:
            self._call(creator, kwargs)
        raise failure

    def _call(self, creator: Callable[..., Any], kwargs: dict[str, Any]) -> gymnasium.Env:
        """Call an env's class or factory, and raise unless it gives a plain env."""
        try:
            made = creator(**kwargs)
        except TypeError as error:
            raise InputError(f"{self.spec.id} failed with {described(error)}. {self._advice(creator)}") from None
        if isinstance(made, gymnasium.vector.VectorEnv):
            made.close()
            advice = "Register that as its vector_entry_point." if self.settings.vector else "Set env.vector=true."
            raise GivesVectorEnv(f"env.id {self.settings.id} gives a vector env. {advice}")
        if is_parallel_env(made, f"env.id {self.settings.id}"):
            if self.settings.is_exclusive:
                raise _GivesParallelEnv(made)
            made.close()
            raise _GivesParallelEnv
        if not isinstance(made, gymnasium.Env):
            raise InputError(f"env.id {self.settings.id} must give a gymnasium.Env, not {shape_of(made)}.")
        return made

    def _advice(self, creator: Callable[..., Any]) -> str:
        """Name the key of `env.kwargs` that the env's constructor does not take, if there is one."""
        # Many envs pass **kwargs on to a base class, so the arguments of the bases count too.
        functions = [base.__init__ for base in getattr(creator, "__mro__", ())] or [creator]
        known = {name for function in functions for name in inspect.signature(function).parameters}
        for key in self.settings.kwargs:
            if key not in known:
                guess = f" Did you mean env.{key}?" if key in vars(self.settings) else suggestion(key, known)
                return f"env.kwargs.{key} is not among its named arguments.{guess or ' Remove it.'}"
        if "num_envs" in known:
            return "If it builds a vector env, set env.vector=true."
        return f"It was given env.kwargs={self.settings.kwargs}."

    @contextmanager
    def _missing_packages(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
            if advice := install_advice(error):
                raise InputError(f"env.id {self.settings.id!r}, as it is set up, needs {advice}") from None
            raise InputError(f"env.id {self.settings.id!r} cannot be built here: {described(error)}") from None


@dataclass(eq=False)
class SpareEnv:
    """An env that collects no data. Each process builds its own when it first needs it, and resets it with `seed`."""

    factory: EnvFactory
    seed: int
    _env: gymnasium.Env | None = None

    def method(self, name: str) -> Callable[..., Any]:
        if self._env is None:
            self._env = self.factory.spare(self.seed)
        if not has_method(self._env, name):
            raise InputError(f"{self.factory.spec.id} has no method {name}. Add it to the env.")
        return self._env.get_wrapper_attr(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_env": None}


@dataclass(eq=False)
class EnvFunction:
    """A picklable method of a spare env, such as `compute_reward`. Functions that are pickled together share theirs."""

    env: SpareEnv
    name: str
    _method: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._method is None:
            self._method = self.env.method(self.name)
        return self._method(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_method": None}


def _attributes(spare: gymnasium.Env, env_id: str) -> Attributes:
    if isinstance(spare, FirstEnv):
        return Attributes.of(spare.vector, env_id)
    return Attributes.of_stacks([team_layers(spare.game.env) if isinstance(spare, Member) else layers(spare)], env_id)


def has_method(env: gymnasium.Env, name: str) -> bool:
    """Whether the env or a wrapper has the method. One that only raises NotImplementedError does not count."""
    return env.has_wrapper_attr(name) and is_implemented(env.get_wrapper_attr(name))
