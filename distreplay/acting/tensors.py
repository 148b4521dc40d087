"""Observations as the tensors that an agent acts on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from distreplay.agents.base import Obs
from distreplay.core.spaces import Space


def obs_of(space: Space, leaves: Mapping[str, np.ndarray], envs: np.ndarray) -> Obs:
    """Copy the rows `envs` of those of a vector env's leaves that are in `space`."""
    return {path: torch.from_numpy(leaves[path].take(envs, 0)) for path in space.leaves}


def stack_obs(space: Space, observations: Sequence[Any]) -> Obs:
    flat = [space.flatten(obs) for obs in observations]
    leaves = space.leaves.items()
    return {path: torch.from_numpy(np.array([obs[path] for obs in flat], leaf.dtype)) for path, leaf in leaves}
