"""Wrapping a buffer's batches as an agent's tensors, without copying them."""

from collections.abc import Mapping

import numpy as np
import torch

from distreplay.agents.base import SequenceBatch, Transitions, Windows
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.replay.batch import Batch, Sequences


def transitions(batch: Batch, space: Space, parts: ActionParts | None = None) -> Transitions:
    """`space` is the observation's. A Dict or Tuple of actions needs its `parts`."""
    return Transitions(
        obs=_all(space.flatten(batch.obs)),
        action=torch.from_numpy(parts.join(batch.action, batch.key.shape) if parts else batch.action),
        reward=torch.from_numpy(batch.reward),
        next_obs=_all(space.flatten(batch.next_obs)),
        discount=torch.from_numpy(batch.discount),
        weight=torch.from_numpy(batch.weight),
        extra=_all(batch.extra),
        final_obs=None if batch.final_obs is None else _all(space.flatten(batch.final_obs)),
        info=_all(batch.info),
    )


def windows(batch: Sequences, space: Space, parts: ActionParts) -> Windows:
    return Windows(
        obs=_all(space.flatten(batch.obs)),
        action=torch.from_numpy(parts.join(batch.action, batch.key.shape)),
        reward=torch.from_numpy(batch.reward),
        discount=torch.from_numpy(batch.discount),
        mask=torch.from_numpy(batch.mask),
        weight=torch.from_numpy(batch.weight),
        info=_all(batch.info),
    )


def sequences(batch: Sequences, space: Space, parts: ActionParts, memory_size: int, n_step: int) -> SequenceBatch:
    memory = np.zeros((len(batch), memory_size), np.float32) if batch.state is None else batch.state
    return SequenceBatch(
        obs=_all(space.flatten(batch.obs)),
        action=torch.from_numpy(parts.join(batch.action, batch.key.shape)),
        reward=torch.from_numpy(batch.reward),
        discount=torch.from_numpy(batch.discount),
        mask=torch.from_numpy(batch.mask),
        trained=torch.from_numpy(batch.trained),
        memory=torch.from_numpy(memory),
        weight=torch.from_numpy(batch.weight),
        n_step=n_step,
        info=_all(batch.info),
    )


def _all(arrays: Mapping[str, np.ndarray | torch.Tensor]) -> dict[str, torch.Tensor]:
    """Observations that were gathered on a device are tensors already."""
    return {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in arrays.items()}
