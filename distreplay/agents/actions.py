"""Converting Box actions between the env's shape and scale and the flat vectors in -1..1 that networks use."""

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.core.spaces import Leaf


class BoxActions(nn.Module):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape
        self.width = leaf.low.size
        self.dtype = torch.from_numpy(np.empty(0, leaf.dtype)).dtype
        low = leaf.low.flatten()
        high = leaf.high.flatten()
        half_range = (high - low) / 2
        inverse = np.divide(1, half_range, out=np.zeros_like(half_range), where=half_range > 0)
        self.low, self.high, self.centre, self.half_range, self.inverse = (
            nn.Buffer(torch.from_numpy(x), persistent=False) for x in (low, high, low + half_range, half_range, inverse)
        )

    def to_env(self, unit: Tensor) -> Tensor:
        # The bounds are exact in the env's dtype, so a value clamped in float64 cannot round past them.
        action = torch.addcmul(self.centre, unit.double(), self.half_range).clamp_(self.low, self.high)
        if not self.dtype.is_floating_point:
            action.round_()
        return action.to(self.dtype).view(-1, *self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        return (action.reshape(-1, self.width).double() - self.centre).mul_(self.inverse).float()
