"""Scaling rewards by the size of the returns, so that values fit a fixed range of atoms."""

import torch
from torch import Tensor, nn

from distreplay.agents.team import SINGLE_LEARNER

MEMORY = 1000  # batches, about, that the mean and the variance look back over
LEAST_ENDING = 0.01  # keeps the average value finite where γ is 1 and no episode terminates


class ReturnScale(nn.Module):
    """`divisor` is the deviation of the discounted returns that it observes.

    With a `limit`, it is also large enough to bring the largest return so far within that. There, an episode that was
    cut off counts as going on from a state of average value, as the critics bootstrap past its end.
    """

    def __init__(self, limit: float | None) -> None:
        super().__init__()
        self.limit, self.team = limit, SINGLE_LEARNER
        self.batches, self.mean, self.variance, self.largest = (
            nn.Buffer(torch.zeros((), dtype=torch.float64)) for _ in range(4)
        )
        self.divisor = nn.Buffer(torch.ones(()))

    def observe(self, returns: Tensor, final_discounts: Tensor) -> None:
        apart, share = returns.double() - self.mean, self.batches.add_(1).clamp(max=MEMORY).reciprocal_()
        offset, spread = self.team.means([apart.mean(), apart.square().mean()])
        move = offset * share
        self.mean.add_(move)
        self.variance.lerp_(spread, share).sub_(move * move)
        divisor = (self.variance.clamp(min=0) + 1e-8).sqrt_()
        if self.limit is not None:
            # The average value v solves v = mean(returns + final_discounts · v).
            average = returns.mean() / (1 - final_discounts.mean()).clamp(min=LEAST_ENDING)
            values = returns + final_discounts * average
            self.largest.copy_(self.largest.maximum(self.team.largest(values.abs().max().double())))
            divisor = divisor.maximum(self.largest / self.limit)
        self.divisor.copy_(divisor)
