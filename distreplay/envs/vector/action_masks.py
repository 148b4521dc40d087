"""`env.action_mask` for a native vector env that gives its masks in the info."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue, from_torch
from distreplay.envs.action_mask import WAY_OUT, as_flags, missing_mask, space_with_mask
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed, StepResult, arrays_of
from distreplay.envs.vector.info import given_by
from distreplay.envs.vector.native import Native


class MasksFromInfo(CheckedVectorEnv):
    """Adds `info[key]` to the observations, as `MaskFromInfo` does. `native` is the env beneath any frame stack."""

    steps_together = True
    adds_mask = True

    def __init__(self, env: CheckedVectorEnv, native: Native, key: str) -> None:
        self.env, self.num_envs, self.metadata, self.first = env, env.num_envs, env.metadata, env.first
        self.single_action_space, self._native, self._key, parts = env.single_action_space, native, key, native.parts
        self.single_observation_space = space_with_mask(env.single_observation_space, key, parts)
        self.stacks = env.stacks
        self.space = arrays_of(self.single_observation_space)
        self._masks, self._every = np.ones((env.num_envs, parts.choices), np.int8), np.ones(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs | self._read(info, options["reset_mask"] if options else self._every), info

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        obs, reward, terminated, truncated, info = self.env.step(actions, envs)
        given = given_by(info, self._key, self.num_envs) & ~self._native.lacks_final_info
        for env in np.flatnonzero(self._native.lacks_final_info & ~terminated):
            raise EnvFailed(int(env)) from BadValue(
                f"it cut an episode off and reset itself, and gave no final_info with its last {self._key!r}. {WAY_OUT}"
            )
        needed = ~terminated | given
        self._masks = self._masks | ~needed[:, None]
        return obs | self._read(info, needed), reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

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
