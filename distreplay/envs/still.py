"""Building an env that must not move, such as a robot that an outside actor drives, to read its spaces and methods."""

from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium
import numpy as np

from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import first_line
from distreplay.envs.build import EnvFactory
from distreplay.envs.settings import EnvSettings
from distreplay.envs.vector.base import CheckedVectorEnv
from distreplay.envs.vector.native import Native

DESCRIBE = "describe what the actors send in env.spaces, in the place of env.id"


class StillFactory(EnvFactory):
    """Neither the env that it builds nor the user's wrappers are ever reset or stepped."""

    def spare(self, seed: int) -> gymnasium.Env:
        """The env for the goal functions. It is not reset, so its generator is seeded here."""
        env = self._without_options()
        env.unwrapped.np_random = np.random.default_rng(seed)
        return env

    def _make(self, creator: Callable[..., Any], kwargs: dict[str, Any], bare: bool = False) -> gymnasium.Env:
        return _Locked(super()._make(creator, kwargs, bare=True), self.spec.id)

    def _with_options(self, env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
        return super()._with_options(_StandIn(env, self.spec.id, settings.resize), settings)

    def _native_with_options(self, env: Native) -> CheckedVectorEnv:
        if self.settings.pixels:
            raise CannotCombine(
                f"env.pixels must reset {self.spec.id} to find the size of its frames, but only outside actors may "
                f"move it. Remove env.vector, or {DESCRIBE}."
            )
        return super()._native_with_options(env)


class _Locked(gymnasium.Wrapper):
    """Lies beneath the user's wrappers, as some reset the env while they are built."""

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        super().__init__(env)
        self._name = name

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> NoReturn:
        self._refuse("reset")

    def step(self, action: Any) -> NoReturn:
        self._refuse("step")

    def _refuse(self, verb: str) -> NoReturn:
        raise InputError(
            f"One of env.wrappers tries to {verb} {self._name}, which only outside actors may move. "
            f"Change the wrapper, or {DESCRIBE}."
        )


class _StandIn(gymnasium.Wrapper):
    """Lies above the user's wrappers, and answers the reset with which `env.pixels` finds the size of a frame."""

    def __init__(self, env: gymnasium.Env, name: str, size: tuple[int, int] | None) -> None:
        super().__init__(env)
        self._name = name
        self._size = size

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> NoReturn:
        raise AssertionError(f"{self._name} must not be stepped.")

    def render(self) -> Any:
        if self._size:
            return np.zeros((*self._size, 3), np.uint8)
        try:
            frame = self.env.render()
        except Exception as error:
            raise self._no_frame(first_line(error)) from None
        if frame is None:
            raise self._no_frame("it gave None")
        return frame

    def _no_frame(self, cause: str) -> InputError:
        return InputError(
            f"env.pixels is on, but {self._name} draws no frame before a reset ({cause}), and only outside actors may "
            f"move it. Set env.resize to the size of their frames, or {DESCRIBE}."
        )
