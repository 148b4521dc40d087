"""`env.action_mask` for a native vector env that gives its masks in the info."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.action_masks import WAY_OUT, as_flags
from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue, from_torch
from distreplay.envs.action_mask import missing_mask, space_with_mask
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed, Layer, StepResult
from distreplay.envs.vector.info import given_by, of_envs
from distreplay.envs.vector.native import Native


class MasksFromInfo(Layer):
    """Adds `info[key]` to the observations, as `MaskFromInfo` does. `native` is the env beneath any other layers."""

    def __init__(self, env: CheckedVectorEnv, native: Native, key: str) -> None:
        super().__init__(env, space_with_mask(env.single_observation_space, key, native.parts))
        self.adds_mask = True
        self.is_in_doubt = not native.shows_last_frames  # it may lack a final_info
        self._native = native
        self._key = key
        self._masks = np.ones((env.num_envs, native.parts.choices), np.int8)

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        needed = np.zeros(self.num_envs, bool)
        needed[envs] = True
        return obs | self._read(self._by_env(info), needed)

    def after_step(self, actions: np.ndarray, result: StepResult) -> StepResult:
        if not self._native.gives_first_info:
            raise BadValue(
                f"it reset itself and gave no final_info, so its info[{self._key!r}] is the ended episode's, and the "
                f"next has no first mask. Give a final_info, or put the mask in the observation. {WAY_OUT}"
            )
        info = self._by_env(result.info)
        given = given_by(info, self._key, self.num_envs)
        needed = ~result.terminated | given
        self._masks = self._masks * needed[:, None]  # a termination with no mask allows nothing
        return result._replace(obs=result.obs | self._read(info, needed))

    def _by_env(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turn masks that come by part of a Dict action, each with a row for every env, into a dict for each env."""
        if not isinstance(info.get(self._key), Mapping):
            return info
        return {self._key: [masks or None for masks in of_envs(info[self._key], list(range(self.num_envs)))]}

    def _read(self, info: Mapping[str, Any], needed: np.ndarray) -> Leaves:
        if (lacking := needed & ~given_by(info, self._key, self.num_envs)).any():
            raise EnvFailed(int(lacking.argmax())) from missing_mask(self._key)
        if needed.any():
            self._masks = self._masks.copy()
            self._masks[needed] = self._flags(from_torch(info[self._key]), needed.nonzero()[0])
        return {self._key: self._masks}

    def _flags(self, masks: Any, envs: np.ndarray) -> np.ndarray:
        if isinstance(masks, np.ndarray) and masks.shape == self._masks.shape and np.isin(masks[envs], (0, 1)).all():
            return masks[envs]
        return np.array([as_flags(f"info[{self._key!r}]", masks[env], self._native.parts) for env in envs])
