"""A user's wrappers and reward function."""

from __future__ import annotations

import copy
from functools import partial
from numbers import Real
from typing import Any

import gymnasium
import numpy as np

from distreplay.envs.settings import EnvSettings
from distreplay.errors import InputError
from distreplay.imports import Plugin, call_path, import_path, require_signature, shape_of, with_own_files


def with_plugins(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise InputError(f"env.id {settings.id} must set self.{name} to a Gymnasium space.")
    for index, wrapper in enumerate(map(as_plugin, settings.wrappers)):
        what = f"env.wrappers.{index}"
        env = call_path(wrapper.name, what, {"env": env}, wrapper.args)
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"{what} {wrapper.name} must return a gymnasium.Env, not {shape_of(env)}.")
    return OwnReward(env, as_plugin(settings.reward)) if settings.reward else env


class OwnReward(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, plugin: Plugin) -> None:
        super().__init__(env)
        self._what, function = f"env.reward {plugin.name}", import_path(plugin.name, "env.reward")
        require_signature(function, self._what, ["obs", "action", "next_obs", "reward", "info"], plugin.args)
        self._function = partial(function, **with_own_files(plugin.args))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = copy.deepcopy(obs)  # the env may reuse its array
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward, self._obs = self._function(self._obs, action, obs, reward, info), copy.deepcopy(obs)
        if not isinstance(reward, Real) and not (isinstance(reward, np.ndarray | np.bool_) and reward.size == 1):
            raise InputError(f"{self._what} must return one number, not {shape_of(reward)}.")
        return obs, float(np.asarray(reward).item()), terminated, truncated, info


def as_plugin(entry: str | Plugin) -> Plugin:
    return Plugin(name=entry) if isinstance(entry, str) else entry
