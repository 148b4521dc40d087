"""What the env loop asks of action masks."""

import numpy as np

from distreplay.core.action_masks import WAY_OUT
from distreplay.core.actions import ActionParts
from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue
from distreplay.envs.vector.base import EnvFailed


def check_masks(parts: ActionParts, obs: Leaves, rows: np.ndarray, is_team: bool) -> None:
    """Check the masks of the rows that are about to act. Only one of several branches or agents may be absent."""
    flags = parts.flags(obs)[rows]
    _refuse(rows[((flags != 0) & (flags != 1)).any(1)], "must be 1 for a legal action and 0 for any other")
    if parts.is_one_choice and not is_team:
        _refuse(rows[~flags.any(1)], "allows no action, yet the episode goes on. End it, or allow one")


def _refuse(rows: np.ndarray, why: str) -> None:
    if len(rows):
        raise EnvFailed(int(rows[0])) from BadValue(f"its action mask {why}. {WAY_OUT}")
