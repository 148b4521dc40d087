"""Scaling rewards by the size of the returns, so that values fit a fixed range of atoms."""

import torch
from torch import Tensor, nn

from distreplay.agents.team import SINGLE_LEARNER

MEMORY = 1000  # batches, about, that the mean and the variance look back over


class ReturnScale(nn.Module):
    """`divisor` is the deviation of the discounted returns that it observes.

    With a `limit`, it is also large enough to bring the largest return so far within that.
    """

    def __init__(self, limit: float | None) -> None:
        super().__init__()
        self.limit, self.team = limit, SINGLE_LEARNER
        self.batches, self.mean, self.variance, self.largest = (
            nn.Buffer(torch.zeros((), dtype=torch.float64)) for _ in range(4)
        )
        self.divisor = nn.Buffer(torch.ones(()))

    def observe(self, returns: Tensor) -> None:
        apart, share = returns.double() - self.mean, self.batches.add_(1).clamp(max=MEMORY).reciprocal_()
        offset, spread = self.team.means([apart.mean(), apart.square().mean()])
        move = offset * share
        self.mean.add_(move)
        self.variance.lerp_(spread, share).sub_(move * move)
        divisor = (self.variance.clamp(min=0) + 1e-8).sqrt_()
        if self.limit is not None:
            self.largest.copy_(self.largest.maximum(self.team.largest(returns.abs().max().double())))
            divisor = divisor.maximum(self.largest / self.limit)
        self.divisor.copy_(divisor)
