"""Copies of a plain env as one vector env."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed, StepResult, arrays_of, convert_leaves
from distreplay.envs.wrappers import has_own_wrappers, stacked_keys


class Copies(CheckedVectorEnv):
    """Steps `count` envs in turn. `make` builds the one with a given index, which must have the wrapper `Checked`.

    Unlike Gymnasium's `SyncVectorEnv` it can leave envs out of a step, says which env failed, and gathers only the
    `info_keys`, or with None all. Each entry is an array of objects, with None where an env did not give it.
    """

    steps_together = False

    def __init__(self, make: Callable[[int], gymnasium.Env], count: int, info_keys: Collection[str] | None) -> None:
        self.envs: list[gymnasium.Env] = []
        try:
            for i in range(count):
                self.envs.append(make(i))
        except Exception as error:
            self.close()
            raise EnvFailed(i) from error
        self.num_envs = count
        self.first = self.envs[0]
        self.metadata = {**self.first.metadata, "autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = self.first.observation_space
        self.single_action_space = self.first.action_space
        self.space = arrays_of(self.single_observation_space)
        self.parts = ActionParts(Space.of(self.single_action_space, "action"))
        self.stacks = stacked_keys(self.first)
        self.adds_mask = self.first.has_wrapper_attr("adds_action_mask")
        self.has_wrappers = has_own_wrappers(self.first)
        self._all = np.arange(count)
        self._info_keys = None if info_keys is None else tuple(info_keys)
        self._obs = {path: np.empty((count, *leaf.shape), leaf.dtype) for path, leaf in self.space.leaves.items()}
        for path, leaf in self.space.leaves.items():  # so that an env that is yet to be reset passes the checks
            self._obs[path][:] = 0 if leaf.kind == "box" else leaf.low
        self._shape = self.single_observation_space.shape
        self._plain = None if "items" in self.space.tree else self._obs[self.space.root]  # of one array
        self._nested: list[Any] = [None] * count  # each env's newest observation, if that is a Dict or a Tuple

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        """Reset all envs, or those in `options["reset_mask"]`. A `seed` is a list, with one for each env."""
        infos: dict[str, np.ndarray] = {}
        for i in np.flatnonzero(options["reset_mask"]).tolist() if options else range(self.num_envs):
            try:
                obs, info = self.envs[i].reset(seed=None if seed is None else seed[i])
                self._put(i, obs)
                if info:
                    self._gather(infos, i, info)
            except Exception as error:
                raise EnvFailed(i) from error
        return convert_leaves(self.space, self._obs, self.num_envs), infos

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        count = self.num_envs
        self.moved = self._all if envs is None else envs
        reward: list[Any] = [0.0] * count
        terminated = np.zeros(count, bool)
        truncated = np.zeros(count, bool)
        infos: dict[str, np.ndarray] = {}
        try:
            # An env may write to its action, so each gets a row of a copy.
            rows = map(self.parts.for_env, actions) if self.parts.nested else actions.copy()
            for i, action in zip(range(count) if envs is None else envs.tolist(), rows, strict=True):
                obs, reward[i], ends, cut, info = self.envs[i].step(action)
                self._put(i, obs)
                if ends or cut:
                    terminated[i] = ends
                    truncated[i] = cut
                if info:
                    self._gather(infos, i, info)
        except Exception as error:
            raise EnvFailed(i) from error
        return StepResult(convert_leaves(self.space, self._obs, count), np.array(reward), terminated, truncated, infos)

    def frames(self, envs: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(self.envs[i].render()) for i in envs]

    def non_arrays(self, env: int) -> dict[str, Any]:
        space = Space.of(self.single_observation_space)
        flat = space.flatten(self._nested[env]) if space.non_arrays else {}
        return {path: flat[path] for path in space.non_arrays}

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.envs:
            env.close()

    def _gather(self, infos: dict[str, np.ndarray], i: int, info: Mapping[str, Any]) -> None:
        for key in info if self._info_keys is None else self._info_keys:
            if key in info:
                if key not in infos:
                    infos[key] = np.full(self.num_envs, None)
                infos[key][i] = info[key]

    def _put(self, i: int, obs: Any) -> None:
        """Copy an env's observation into its row. One that needs no conversion is checked later, with all the rows."""
        rows = self._plain
        if rows is not None and type(obs) is np.ndarray and obs.dtype == rows.dtype and obs.shape == self._shape:
            rows[i] = obs
            return
        self._nested[i] = obs
        for path, value in self.space.flatten(obs).items():
            rows = self._obs[path]
            fits = type(value) is np.ndarray and value.dtype == rows.dtype and value.shape == rows.shape[1:]
            rows[i] = value if fits else self.space.leaves[path].convert(self.space.label(path), value)
