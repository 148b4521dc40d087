"""`env.action_repeat` for a native vector env."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.envs.action_mask import find_mask
from distreplay.envs.vector.base import CheckedVectorEnv, Layer, StepResult


class RepeatedActions(Layer):
    """Keeps each env at its own point of a repeat, as a vector env cannot pause one to wait for the others.

    A `step` goes on until some env needs a new action: its repeat is complete, its episode has ended or begun, or its
    mask forbids the action. The others must be given the same actions again, and keep their observations until then.
    With 3 repeats, and an env B whose first episode has one step of its own:

        call of `step`   1    2    2    3
        A's action       a1   a1   a1   a2
        B's action       b1   b2   b2   b2
        `moved`          B         A    B
    """

    def __init__(self, env: CheckedVectorEnv, times: int, mask_key: str | None) -> None:
        super().__init__(env)
        self.holds_actions = True
        self._times = times
        action = Space.of(env.single_action_space, "action")
        if mask_key:
            action = replace(action, action_mask=find_mask(env.space, action, mask_key, {}, env.adds_mask))
        self._parts = ActionParts(action)
        self._taken = np.zeros(self.num_envs, np.int64)  # how often each env has taken its present action
        self._earned = np.zeros(self.num_envs)  # and the rewards for that
        self._obs = {path: self.blank(path) for path in self.space.leaves}

    def after_reset(self, envs: np.ndarray, obs: Leaves, info: Mapping[str, Any]) -> Leaves:
        self._taken[envs] = 0
        self._earned[envs] = 0
        for path, rows in self._obs.items():
            rows[envs] = obs[path][envs]
        return self._obs

    def step(self, actions: np.ndarray, envs: np.ndarray | None = None) -> StepResult:  # type: ignore[override]
        while True:
            result = self.env.step(actions)
            self._taken += 1
            self._earned += result.reward
            is_over = (self._taken == self._times) | result.terminated | result.truncated
            legal = self._parts.legal(result.obs)
            if legal is not None:
                is_over |= ~self._parts.allowed(actions, legal)
            self.restarted = self.env.restarted
            self.moved = self.env.moved[is_over[self.env.moved]]
            if len(self.moved) or len(self.restarted):
                break
        reward = self._earned.copy()
        obs = self.after_reset(np.concatenate((self.moved, self.restarted)), result.obs, result.info)
        return result._replace(obs=obs, reward=reward)
