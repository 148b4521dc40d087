"""Box actions between the env's shape and scale and the flat -1..1 that networks use."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.spaces import Leaf


class BoxActions(nn.Module):
    low: Tensor
    high: Tensor
    centre: Tensor
    reach: Tensor
    inverse: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape
        self.width = leaf.low.size
        self.dtype = torch.from_numpy(np.empty(0, leaf.dtype)).dtype
        low, high = leaf.low.flatten(), leaf.high.flatten()
        reach = (high - low) / 2
        inverse = np.divide(1, reach, out=np.zeros_like(reach), where=reach > 0)
        buffers = {"low": low, "high": high, "centre": low + reach, "reach": reach, "inverse": inverse}
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def to_env(self, unit: Tensor) -> Tensor:
        # The bounds are exact in the env's dtype, so a value clamped in float64 cannot round past them.
        action = torch.addcmul(self.centre, unit.double(), self.reach).clamp_(self.low, self.high)
        if not self.dtype.is_floating_point:
            action.round_()
        return action.to(self.dtype).view(len(unit), *self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        return (action.reshape(len(action), -1).double() - self.centre).mul_(self.inverse).float()
