"""Checking what an env gives against what the run can store, so that a bad step is refused as it happens."""

from collections.abc import Mapping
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
        self._action_limits = ReadingLimits(run.action)
        self._stacks = [path for path in run.obs.leaves if tensor_name(run.obs, path) in run.stacks]

    def obs(self, obs: Any, info: Mapping[str, Any], terminated: Any = False) -> Leaves:
        """Check an observation, with any mask from its info. The leaves may share its memory."""
        space = self._run.obs
        mask = self._run.action.action_mask
        if mask and mask.from_info:
            flags = info.get(mask.key)
            if flags is None and not terminated:
                raise InputError(f"The run needs info[{mask.key!r}], from reset and each step that does not terminate.")
            flags = np.zeros(self._parts.choices) if flags is None else flags
            obs = with_info_mask(space, obs, mask.key, as_flags(f"info[{mask.key!r}]", flags, self._parts))
        leaves = _converted(space, obs)
        self._obs_limits.check(leaves)
        return leaves

    def stored_obs(self, obs: Any, info: Mapping[str, Any], before: Leaves | None, terminated: Any = False) -> Leaves:
        """Check and copy an observation that is to be stored after `before`, or as the first of an episode."""
        if self._run.may_lack_masks and "action_mask" in info:
            raise InputError(
                "info has an action_mask, but the run does not follow masks. Start the run with "
                "env.action_mask=action_mask, or with env.action_mask=false to go without."
            )
        leaves = self.obs(obs, info, terminated)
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

    def _check_storage(self, space: Space, leaves: Leaves) -> None:
        for path, values in leaves.items():
            dtype = self._run.storage.get(tensor_name(space, path))
            if dtype == "uint8":
                require(space.label(path), values, (values >= 0) & (values <= 1), "within 0..1 to be stored as bytes")
            elif dtype:
                as_dtype(space.label(path), values, np.dtype(dtype))


def _converted(space: Space, value: Any) -> Leaves:
    flat = space.flatten(value)
    return {path: leaf.convert(space.label(path), flat[path]) for path, leaf in space.leaves.items()}
