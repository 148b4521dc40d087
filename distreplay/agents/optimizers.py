"""Checkpointing and gradient averaging for the `torch.optim` optimisers of a user's agent."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from distreplay.agents.team import LearnerGroup


def optimizer_tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    state = optimizer.state_dict()["state"]
    return {f"{i}.{name}": torch.as_tensor(x) for i, of in state.items() for name, x in of.items() if x is not None}


def load_optimizer(optimizer: Optimizer, arrays: Mapping[str, np.ndarray]) -> None:
    """Load the state that `optimizer_tensors` gave. Learning rates are left as they are."""
    state: dict[int, dict[str, Tensor]] = {}
    for key, array in arrays.items():
        index, _, name = key.partition(".")
        state.setdefault(int(index), {})[name] = torch.tensor(array)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def average_gradients(optimizer: Optimizer, team: LearnerGroup) -> None:
    def before_step(*_: object) -> None:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        for grad, mean in zip(grads, team.means(grads) if grads else (), strict=True):
            grad.copy_(mean)

    optimizer.register_step_pre_hook(before_step)
