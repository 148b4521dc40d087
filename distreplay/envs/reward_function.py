"""The function that `env.reward` names. Plain envs, vector envs and teams all call it for one step of one env."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.imports import NamedFunction, Plugin, shape_of
from distreplay.core.values import BadValue, as_number
from distreplay.envs.settings import as_plugin


class RewardFunction:
    def __init__(self, entry: str | Plugin) -> None:
        plugin = as_plugin(entry)
        self._what = f"env.reward {plugin.name}"
        self._function = NamedFunction(plugin, "env.reward", ["obs", "action", "next_obs", "reward", "info"]).load()

    def __call__(self, obs: Any, action: Any, next_obs: Any, reward: Any, info: Mapping[str, Any]) -> float:
        paid = self._function(obs, action, next_obs, reward, info)
        if type(paid) is not float and (paid is None or math.prod(np.shape(paid)) != 1):
            raise BadValue(f"{self._what} must return one number, not {shape_of(paid)}.")
        return as_number(self._what, paid)
