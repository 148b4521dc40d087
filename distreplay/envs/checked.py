"""The wrapper that converts and checks what an env returns, before the `env` options work on it."""

import dis
import traceback
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from distreplay.core.spaces import Space
from distreplay.core.values import BadValue, as_flag, as_number, check_result
from distreplay.envs.info_keys import with_text_keys
from distreplay.envs.settings import MAX_EPISODE_STEPS

_ADDED_BY_MAKE = (wrappers.PassiveEnvChecker, wrappers.OrderEnforcing, wrappers.TimeLimit)


class Checked(gymnasium.Wrapper):
    """Returns a float reward, bool flags and an info dict, or raises BadValue. With `obs`, it converts that too."""

    def __init__(self, env: gymnasium.Env, obs: bool) -> None:
        super().__init__(env)
        self._convert = Space.of(env.observation_space).convert if obs else None

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The inner env's spec. It leaves this wrapper out, so that Gymnasium can build the env again from it."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        result = self.env.reset(seed=seed, options=options)
        check_result("reset", result)
        obs, info = result
        return self._convert(obs) if self._convert else obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        result = self.env.step(action)
        if type(result) is not tuple or len(result) != 5 or type(result[4]) is not dict:
            check_result("step", result)
        obs, reward, terminated, truncated, info = result
        return (
            self._convert(obs) if self._convert else obs,
            as_number("reward", reward),
            terminated is not False and as_flag("terminated", terminated),
            truncated is not False and as_flag("truncated", truncated),
            with_text_keys(info),
        )


def with_checks(env: gymnasium.Env, obs: bool) -> gymnasium.Env:
    """Put `Checked` around the user's wrappers, which may mend a value. With none, it goes next to the env itself.

    There it sees a bad value before the wrappers of `gymnasium.make` fail on it.
    """
    if own_wrappers(env) or not isinstance(env, gymnasium.Wrapper):
        return Checked(env, obs)
    innermost = layers(env)[1]
    assert isinstance(innermost, gymnasium.Wrapper)
    innermost.env = Checked(innermost.env, obs)
    return env


def bad_value_behind(error: BaseException) -> BadValue | None:
    """Find the bad reward, flag or info, if any, that a user's wrapper held when it failed with `error`.

    Such a wrapper fails on the value before `Checked` sees it. They nearly all use Gymnasium's names for the values.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        held = frame.f_locals
        if isinstance(held.get("self"), gymnasium.Wrapper) and frame.f_code.co_name == "step":
            try:
                as_number("reward", held.get("reward", 0.0))
                for flag in ("terminated", "truncated"):
                    as_flag(flag, held.get(flag, False))
                check_result("step", (None, 0.0, False, False, held.get("info", {})))
            except BadValue as bad:
                return bad
    return None


def layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """List the env itself and then its wrappers, from the inside out."""
    return [*layers(env.env), env] if isinstance(env, gymnasium.Wrapper) else [env]


def own_wrappers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """List the wrappers that `gymnasium.make` does not add by itself."""
    return [layer for layer in layers(env)[1:] if type(layer) not in _ADDED_BY_MAKE]


def is_implemented(method: Any) -> bool:
    """Whether it can be called, and does more than raise NotImplementedError."""
    if not callable(method) or getattr(method, "__isabstractmethod__", False):
        return False
    code = getattr(method, "__code__", None)
    if code is None or "NotImplementedError" not in code.co_names:
        return True
    return any(step.opname.startswith("RETURN") for step in dis.get_instructions(code))


def lift_step_limits(env: gymnasium.Env) -> None:
    """Put out of action the time limits that came with an env, as from a factory that calls `gymnasium.make`."""
    for layer in layers(env):
        if isinstance(layer, wrappers.TimeLimit):
            layer._max_episode_steps = MAX_EPISODE_STEPS
