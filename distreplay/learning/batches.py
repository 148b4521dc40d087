"""Converting NumPy batches to an agent's tensors."""

from collections.abc import Mapping

import numpy as np
import torch

from distreplay.agents.base import Agent, SequenceBatch, Transitions, Update, Windows
from distreplay.agents.plan import AgentPlan
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.replay.batch import Batch, Sequences


def eager_update(agent: Agent, batch: Transitions, aux: Transitions | Windows | None = None) -> Update:
    """Call `agent.update`, which in a user's agent may take one batch alone."""
    return agent.update(batch, aux) if aux else agent.update(batch)


def transitions(batch: Batch, space: Space, parts: ActionParts | None = None) -> Transitions:
    """Wrap a batch's arrays as tensors, without copying them. A Dict or Tuple of actions needs its `parts`."""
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


def windows(batch: Sequences, space: Space) -> Windows:
    return Windows(_all(space.flatten(batch.obs)), *map(torch.from_numpy, (batch.action, batch.mask, batch.weight)))


def sequences(batch: Sequences, plan: AgentPlan, parts: ActionParts, memory_size: int, n_step: int) -> SequenceBatch:
    memory = np.zeros((len(batch), memory_size), np.float32) if batch.state is None else batch.state
    arrays = {name: getattr(batch, name) for name in ("reward", "discount", "mask", "trained", "weight")}
    tensors = _all(arrays | {"action": parts.join(batch.action, batch.key.shape), "memory": memory})
    return SequenceBatch(_all(plan.obs.flatten(batch.obs)), n_step=n_step, info=_all(batch.info), **tensors)


def _all(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
