"""`env.frame_stack` for a native vector env."""

from typing import Any

import numpy as np

from distreplay.core.steps import Leaves
from distreplay.envs.vector.base import CheckedVectorEnv, StepResult, arrays_of
from distreplay.envs.wrappers import stacked_space


class StackedFrames(CheckedVectorEnv):
    """Stacks the same leaves as `StackFrames` does. An episode's first stack repeats its first frame."""

    steps_together = True

    def __init__(self, env: CheckedVectorEnv, size: int) -> None:
        self.env, self.num_envs, self.metadata, self.first = env, env.num_envs, env.metadata, env.first
        self.single_action_space = env.single_action_space
        self.single_observation_space, paths = stacked_space(env.single_observation_space, size)
        self.space = arrays_of(self.single_observation_space)
        self.stacks = dict.fromkeys(paths, size)
        leaves = self.space.leaves
        self._stacks = {path: np.zeros((env.num_envs, *leaves[path].shape), leaves[path].dtype) for path in paths}
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Leaves, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._begin(obs, options["reset_mask"] if options else np.ones(self.num_envs, bool))
        return obs | self._stacks, info

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        obs, reward, terminated, truncated, info = self.env.step(actions, envs)
        for path, stack in self._stacks.items():
            self._stacks[path] = np.concatenate((stack[:, 1:], obs[path][:, None]), 1)
        if self.resets_next_step:
            self._begin(obs, self._ended)
        self._ended = terminated | truncated
        return obs | self._stacks, reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _begin(self, obs: Leaves, mask: np.ndarray) -> None:
        for path, stack in self._stacks.items():
            stack[mask] = obs[path][mask][:, None]
        self._ended = self._ended & ~mask
