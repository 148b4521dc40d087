"""Checking what an env gives against what the run can store, so that a bad step is refused as it happens."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from distreplay.client.protocol import RunDescription, tensor_name
from distreplay.core.action_masks import as_flags
from distreplay.core.actions import ActionParts, with_info_mask
from distreplay.core.errors import InputError
from distreplay.core.readings import ReadingLimits
from distreplay.core.spaces import Space
from distreplay.core.values import BadValue, as_dtype, require

Leaves = dict[str, np.ndarray]


class StepChecks:
    """Its methods return the leaves by path, in their shapes and dtypes."""

    def __init__(self, run: RunDescription) -> None:
        self._run = run
        self._parts = ActionParts(run.action)
        self._obs_limits = ReadingLimits(run.obs)
        self._acting = run.obs.without(run.critic_only)
        self._acting_limits = ReadingLimits(self._acting)
        self._action_limits = ReadingLimits(run.action)
        self._stacks = [path for path in run.obs.leaves if tensor_name(run.obs, path) in run.stacks]

    def acting_obs(self, obs: Any, info: Mapping[str, Any]) -> Leaves:
        """Check what the policy takes of an observation. The leaves may share its memory."""
        leaves = _converted(self._acting, self._with_mask(obs, info, False))
        self._acting_limits.check(leaves)
        return leaves

    def stored_obs(self, obs: Any, info: Mapping[str, Any], before: Leaves | None, terminated: Any = False) -> Leaves:
        """Check and copy an observation that is to be stored after `before`, or as the first of an episode."""
        if self._run.may_lack_masks and "action_mask" in info:
            raise InputError(
                "info has an action_mask, but the run does not follow masks. Start the run with "
                "env.action_mask=action_mask, or with env.action_mask=false to go without."
            )
        obs = self._with_mask(obs, info, terminated)
        try:
            leaves = _converted(self._run.obs, obs)
        except BadValue:
            self._run.require_critic_only(partial(_has_leaf, self._run.obs, obs))
            raise
        self._obs_limits.check(leaves)
        self._check_storage(self._run.obs, leaves)
        for path in self._stacks:
            stack = leaves[path]
            if not np.array_equal(stack[:-1], (stack if before is None else before[path])[1:]):
                raise BadValue(
                    f"{self._run.obs.label(path)} is not a frame stack: each must be the one before, moved on by a "
                    "frame, and the first must repeat its frame (padding_type='reset')."
                )
        return {path: values.copy() for path, values in leaves.items()}

    def action(self, action: Any) -> Leaves:
        leaves = _converted(self._run.action, action)
        self._action_limits.check(leaves)
        self._check_storage(self._run.action, leaves)
        return leaves

    def _with_mask(self, obs: Any, info: Mapping[str, Any], terminated: Any) -> Any:
        """Add any mask from the info to an observation."""
        mask = self._run.action.action_mask
        if not mask or not mask.from_info:
            return obs
        flags = info.get(mask.key)
        if flags is None and not terminated:
            raise InputError(f"The run needs info[{mask.key!r}], from reset and each step that does not terminate.")
        flags = np.zeros(self._parts.choices) if flags is None else flags
        return with_info_mask(self._run.obs, obs, mask.key, as_flags(f"info[{mask.key!r}]", flags, self._parts))

    def _check_storage(self, space: Space, leaves: Leaves) -> None:
        for path, values in leaves.items():
            dtype = self._run.storage.get(tensor_name(space, path))
            if dtype == "uint8":
                require(space.label(path), values, (values >= 0) & (values <= 1), "within 0..1 to be stored as bytes")
            elif dtype:
                as_dtype(space.label(path), values, np.dtype(dtype))


def _has_leaf(space: Space, value: Any, path: str) -> bool:
    try:
        space.without(space.leaves.keys() - {path}).flatten(value)
    except BadValue:
        return False
    return True


def _converted(space: Space, value: Any) -> Leaves:
    flat = space.flatten(value)
    return {path: leaf.convert(space.label(path), flat[path]) for path, leaf in space.leaves.items()}
