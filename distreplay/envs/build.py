"""Building an env from its settings, in this process or in another."""

import copy
import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import load_env_creator

from distreplay.core.errors import InputError
from distreplay.core.imports import as_arguments, described, shape_of
from distreplay.core.validation import suggestion
from distreplay.envs.action_mask import mask_paths
from distreplay.envs.checked import own_wrappers
from distreplay.envs.described import stand_in
from distreplay.envs.registry import find_env, find_vector_env, install_advice, load_module
from distreplay.envs.rendering import ByteFrames, use_headless_defaults
from distreplay.envs.settings import EnvSettings
from distreplay.envs.vector.action_masks import MasksFromInfo
from distreplay.envs.vector.base import CheckedVectorEnv
from distreplay.envs.vector.build import check_options, make_native, takes
from distreplay.envs.vector.copies import Copies
from distreplay.envs.vector.native import FirstEnv, Native
from distreplay.envs.vector.stacking import StackedFrames
from distreplay.envs.vector.teams import FirstMember, Game, Member, Teams, is_parallel_env
from distreplay.envs.wrapper_check import vector_wrapper_warnings, wrapper_warnings
from distreplay.envs.wrappers import OwnReward, with_own_reward, with_plugins, wrap


class GivesVectorEnv(InputError):
    """What was built as a plain env turned out to be a vector env."""


class _GivesParallelEnv(Exception):
    """What was built as a plain env turned out to be PettingZoo's."""


class EnvFactory:
    """Builds an env from its settings. It can be cloudpickled, even for an env that only this process registered."""

    def __init__(self, settings: EnvSettings) -> None:
        use_headless_defaults()
        self.settings = settings
        vector = settings.vector or settings.is_envpool
        find = find_vector_env if vector else find_env
        self.spec, self._modules = (stand_in(settings.spaces), []) if settings.spaces else find(settings.id)
        self.is_native = vector and self.spec.vector_entry_point is not None  # or else it runs as copies
        if self.is_native:
            check_options(settings)
        self._private: dict[int, gymnasium.Env] = {}
        self.rendered_wrapper: Callable[[gymnasium.Env], gymnasium.Env] | None = None  # outermost; it needs frames
        self.has_wrappers = False  # of the user's, in `env.wrappers` or in a factory; known once an env is built
        self.is_team = False  # whether it has several agents; likewise

    def __call__(self, render: bool = False, bare: bool = False) -> gymnasium.Env:
        """Build one plain env. Of a native vector env, that is a vector of one.

        With `bare`, it lacks the two wrappers by which Gymnasium checks an env's first calls, which slow every step.
        """
        with self._missing_packages():
            env = self._base(render or self.settings.pixels or self.rendered_wrapper is not None, bare)
            self.has_wrappers = any(not isinstance(wrapper, OwnReward) for wrapper in own_wrappers(env))
            try:
                env = self._with_options(env)
                return self.rendered_wrapper(env) if self.rendered_wrapper else env
            except BaseException:
                env.close()
                raise

    def with_action_mask(self, key: str) -> Self:
        """Return a factory whose envs give their masks under that key of the observation."""
        masked = copy.copy(self)
        masked.settings = replace(self.settings, action_mask=key)
        return masked

    def vector(
        self, count: int, rendered: int = 0, info: Collection[str] | None = (), threads: int = 1
    ) -> CheckedVectorEnv:
        """Build `count` envs, of which the first `rendered` draw frames. Steps give the named `info`; None: all."""
        if not self.is_native and not self.is_team:
            copies = Copies(lambda index: self(index < rendered, bare=index >= rendered), count, info)
            if not self.is_team:  # which only building one tells
                return copies
            copies.close()
        if self.is_team:
            return Teams(lambda index: self._game(index < rendered), self._member, count, info)
        with self._missing_packages():
            native = self._native(count, bool(rendered), threads)
        env = StackedFrames(native, self.settings.frame_stack) if self.settings.frame_stack > 1 else native
        key = self.settings.action_mask
        return MasksFromInfo(env, native, key) if key and not mask_paths(env.space, key) else env

    def warnings(self) -> list[str]:
        """Try the user's wrappers on spare envs, and describe each that would make scores or the policy mislead."""
        if self.is_native:
            with closing(self._native(1, render=False)) as native:
                return vector_wrapper_warnings(native.env)
        return (
            wrapper_warnings(lambda: self._base(render=False), self.settings.action_mask) if self.has_wrappers else []
        )

    def private_env(self, seed: int) -> gymnasium.Env:
        """Return the env whose methods `EnvFunction` calls. It is built once a seed, with no pixel options."""
        if seed not in self._private:
            with self._missing_packages():
                env = self._base(render=False)
            env.reset(seed=seed)
            self._private[seed] = env
        return self._private[seed]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_private": {}}

    def _native(self, count: int, render: bool, threads: int = 1) -> Native:
        self._import_modules()
        if isinstance(entry := self.spec.vector_entry_point, str):
            load_module(entry.partition(":")[0], self.settings.id)
        return make_native(self.spec, self.settings, count, render, threads)

    def _base(self, render: bool, bare: bool = False) -> gymnasium.Env:
        if self.is_native:
            return FirstEnv(self._native(1, render))
        if not self.is_team:
            try:
                return self._plain(render, bare)
            except _GivesParallelEnv:
                self.is_team = True
        return with_own_reward(FirstMember(self._game(render)), self.settings)

    def _with_options(self, env: gymnasium.Env) -> gymnasium.Env:
        has_own_limit = self.is_native or self.is_team
        settings = replace(self.settings, max_episode_steps=None) if has_own_limit else self.settings
        return wrap(ByteFrames(env) if env.render_mode == "rgb_array" else env, settings)

    def _game(self, render: bool) -> Game:
        creator = self._creator()
        kwargs = {**self.spec.kwargs, **as_arguments(self.settings.kwargs, "env.kwargs")}
        drawn = {"render_mode": "rgb_array"} if render and takes(creator, "render_mode") else {}
        return Game(creator(**drawn | kwargs), self.settings)

    def _member(self, member: Member) -> gymnasium.Env:
        return self._with_options(with_own_reward(member, self.settings))

    def _plain(self, render: bool, bare: bool) -> gymnasium.Env:
        creator = self._creator()
        kwargs = {**self.spec.kwargs, **as_arguments(self.settings.kwargs, "env.kwargs")}
        if self.settings.atari:
            if not hasattr(creator, "get_action_meanings") and inspect.isclass(creator):
                raise InputError(f"env.atari is on, but {self.spec.id} is not an Atari game. Turn it off.")
            kwargs["frameskip"] = 1
        if render and "render_mode" not in self.settings.kwargs and self._has_rgb(creator, kwargs):
            kwargs["render_mode"] = "rgb_array"
        return with_plugins(self._make(creator, kwargs, bare), self.settings)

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
            with self._make(creator, kwargs) as env:  # a function tells only through what it builds
                metadata = env.metadata
        return "rgb_array" in (metadata or {}).get("render_modes", ())

    def _make(self, creator: Callable[..., Any], kwargs: dict[str, Any], bare: bool = False) -> gymnasium.Env:
        spec = replace(self.spec, disable_env_checker=True, order_enforce=False) if bare else self.spec
        limit = self.spec.max_episode_steps if self.settings.max_episode_steps is None else None
        try:
            return gymnasium.make(replace(spec, kwargs=kwargs, max_episode_steps=limit))
        except TypeError as error:
            failure = error
        # Gymnasium raises that for wrong arguments, and for a result that is not an env. A direct call tells which.
        try:
            made = creator(**kwargs)
        except TypeError as error:
            raise InputError(f"{self.spec.id} failed with {described(error)}. {self._advice(creator)}") from None
        if isinstance(made, gymnasium.vector.VectorEnv):
            made.close()
            advice = "Register that as its vector_entry_point." if self.settings.vector else "Set env.vector=true."
            raise GivesVectorEnv(f"env.id {self.settings.id} gives a vector env. {advice}")
        if is_parallel_env(made, f"env.id {self.settings.id}"):
            made.close()
            raise _GivesParallelEnv
        if not isinstance(made, gymnasium.Env):
            raise InputError(f"env.id {self.settings.id} must give a gymnasium.Env, not {shape_of(made)}.")
        raise failure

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
        except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled) as error:
            if advice := install_advice(error):
                raise InputError(f"env.id {self.settings.id!r}, as it is set up, needs {advice}") from None
            raise


@dataclass(eq=False)
class EnvFunction:
    """A picklable method of an env, such as `compute_reward`. It runs on a separate env that collects no data.

    The env is built at the first call, and reset once with `seed`. Functions of one factory and seed share
    it, also after being pickled together.
    """

    factory: EnvFactory
    name: str
    seed: int = 0
    _method: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._method is None:
            env = self.factory.private_env(self.seed)
            if not has_method(env, self.name):
                raise InputError(f"{self.factory.spec.id} has no method {self.name}. Add it to the env.")
            self._method = env.get_wrapper_attr(self.name)
        return self._method(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_method": None}


def has_method(env: gymnasium.Env, name: str) -> bool:
    """Whether the env or a wrapper has the method. One that only raises NotImplementedError does not count."""
    method = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if not callable(method) or getattr(method, "__isabstractmethod__", False):
        return False
    code = getattr(method, "__code__", None)
    if code is None or "NotImplementedError" not in code.co_names:
        return True
    return any(step.opname.startswith("RETURN") for step in dis.get_instructions(code))
