"""`env.reward` for a native vector env."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.envs.reward_function import RewardFunction
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed, Layer, StepResult, row_of
from distreplay.envs.vector.info import of_envs


class OwnRewards(Layer):
    """Calls the function once for each env's step, with NumPy values that are nested as a plain env's are."""

    def __init__(self, env: CheckedVectorEnv, function: RewardFunction) -> None:
        super().__init__(env)
        self._function = function
        self._layout = Space.of(env.single_observation_space)
        self._parts = ActionParts(Space.of(env.single_action_space, "action"))
        self._obs: Leaves = {}  # before the next step

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        self._keep(obs)
        return obs

    def after_step(self, actions: np.ndarray, result: StepResult) -> StepResult:
        envs = self.moved.tolist()
        paid = np.zeros(self.num_envs)
        for env, info in zip(envs, of_envs(result.info, envs), strict=True):
            obs = row_of(self._layout, self._obs, env)
            action = self._parts.for_env(actions[env].copy())
            next_obs = row_of(self._layout, result.obs, env)
            try:
                paid[env] = self._function(obs, action, next_obs, float(result.reward[env]), info)
            except Exception as error:
                raise EnvFailed(env) from error
        self._keep(result.obs)
        return result._replace(reward=paid)

    def _keep(self, obs: Leaves) -> None:
        self._obs = {path: rows.copy() for path, rows in obs.items()}
