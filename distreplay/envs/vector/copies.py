"""Copies of a plain env as one vector env."""

from collections.abc import Callable, Collection
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed, Leaves, StepResult, arrays_of, convert_leaves


class Copies(CheckedVectorEnv):
    """Steps `count` envs in turn. `make` builds the one with a given index, which must have the wrapper `Checked`.

    Unlike Gymnasium's `SyncVectorEnv` it can leave envs out of a step, says which env failed, and gathers only the
    `info_keys`, each as an array of objects with None where an env did not give it.
    """

    steps_together = False

    def __init__(self, make: Callable[[int], gymnasium.Env], count: int, info_keys: Collection[str]) -> None:
        self.envs: list[gymnasium.Env] = []
        try:
            for i in range(count):
                self.envs.append(make(i))
        except Exception as error:
            self.close()
            raise EnvFailed(i) from error
        self.num_envs, self.first, self._info_keys = count, self.envs[0], tuple(info_keys)
        self.metadata = {**self.first.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space, self.single_action_space = self.first.observation_space, self.first.action_space
        self.space = arrays_of(self.single_observation_space)
        self.parts = ActionParts(Space.of(self.single_action_space, "action"))
        self._obs = {path: np.empty((count, *leaf.shape), leaf.dtype) for path, leaf in self.space.leaves.items()}
        for path, leaf in self.space.leaves.items():  # so that an env that is yet to be reset passes the checks
            self._obs[path][:] = 0 if leaf.kind == "box" else leaf.low
        self._shape = self.single_observation_space.shape
        self._plain = None if "items" in self.space.tree else self._obs[self.space.root]  # of one array

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. A `seed` is a list, with one for each env."""
        for i in np.flatnonzero(options["reset_mask"]).tolist() if options else range(self.num_envs):
            try:
                self._put(i, self.envs[i].reset(seed=None if seed is None else seed[i])[0])
            except Exception as error:
                raise EnvFailed(i) from error
        return convert_leaves(self.space, self._obs, self.num_envs), {}

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        count, keys, infos = self.num_envs, self._info_keys, {}
        reward: list[Any] = [0.0] * count
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        try:
            # An env may write to its action, so each gets a row of a copy.
            rows = map(self.parts.for_env, actions) if self.parts.nested else actions.copy()
            for i, action in zip(range(count) if envs is None else envs.tolist(), rows, strict=True):
                obs, reward[i], ends, cut, info = self.envs[i].step(action)
                self._put(i, obs)
                if ends or cut:
                    terminated[i], truncated[i] = ends, cut
                for key in keys:
                    if key in info:
                        if key not in infos:
                            infos[key] = np.full(count, None)
                        infos[key][i] = info[key]
        except Exception as error:
            raise EnvFailed(i) from error
        return convert_leaves(self.space, self._obs, count), np.array(reward), terminated, truncated, infos

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.envs:
            env.close()

    def _put(self, i: int, obs: Any) -> None:
        """Copy an env's observation into its row. One that needs no conversion is checked later, with all the rows."""
        rows = self._plain
        if rows is not None and type(obs) is np.ndarray and obs.dtype == rows.dtype and obs.shape == self._shape:
            rows[i] = obs
            return
        for path, value in self.space.flatten(obs).items():
            rows = self._obs[path]
            fits = type(value) is np.ndarray and value.dtype == rows.dtype and value.shape == rows.shape[1:]
            rows[i] = value if fits else self.space.leaves[path].convert(self.space.label(path), value)
