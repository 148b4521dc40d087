"""`env.action_mask` for a native vector env that gives its masks in the info."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.actions import ActionParts
from distreplay.envs.action_mask import missing_mask, space_with_mask
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed, Leaves, StepResult, arrays_of
from distreplay.envs.vector.info import column, given_by
from distreplay.spaces import Space


class MasksFromInfo(CheckedVectorEnv):
    """Adds `info[key]` to the observations, as `MaskFromInfo` does."""

    steps_together = True

    def __init__(self, env: CheckedVectorEnv, key: str) -> None:
        self.env, self.num_envs, self.metadata, self.first = env, env.num_envs, env.metadata, env.first
        self.single_action_space, self._key = env.single_action_space, key
        parts = ActionParts(Space.of(env.single_action_space, "action"))
        self.single_observation_space = space_with_mask(env.single_observation_space, key, parts)
        self.space = arrays_of(self.single_observation_space)
        self._masks, self._every = np.ones((env.num_envs, parts.choices), np.int8), np.ones(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs | self._read(info, options["reset_mask"] if options else self._every), info

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        obs, reward, terminated, truncated, info = self.env.step(actions, envs)
        needed = ~terminated | given_by(info, self._key, self.num_envs)
        self._masks = self._masks | ~needed[:, None]
        return obs | self._read(info, needed), reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _read(self, info: Mapping[str, Any], needed: np.ndarray) -> Leaves:
        if (lacking := needed & ~given_by(info, self._key, self.num_envs)).any():
            raise EnvFailed(int(lacking.argmax())) from missing_mask(self._key)
        if needed.any():
            self._masks = self._masks.copy()
            self._masks[needed] = column(info, self._key, needed.nonzero()[0], self._masks.shape[1:], np.int8) != 0
        return {self._key: self._masks}
