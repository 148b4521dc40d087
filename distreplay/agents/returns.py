"""Scaling rewards by the size of the returns, so that values fit a fixed range of atoms."""

import torch
from torch import Tensor, nn

from distreplay.agents.base import Transitions
from distreplay.agents.learner_group import SINGLE_LEARNER

MEMORY = 1000  # batches, about, that the mean and the variance look back over
LEAST_ENDING = 0.01  # keeps the average value finite where γ is 1 and no episode terminates
STANDARD_ERRORS = 2  # taken off a batch's mean reward, so that a few rare rewards in it do not set the scale


class ReturnScale(nn.Module):
    """`divisor` is the deviation of the discounted returns of the steps that it observes.

    Those are running returns. Under hindsight they are returns-to-go, which follow the relabelled rewards.

    With a `limit`, the divisor is also large enough to bring the largest value so far within that. The critics
    bootstrap past a time limit, so a value can be far larger than any episode's return.
    """

    def __init__(self, limit: float | None) -> None:
        super().__init__()
        self.limit = limit
        self.learner_group = SINGLE_LEARNER
        self.batches = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.variance = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.largest = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.divisor = nn.Buffer(torch.ones(()))

    def observe(self, batch: Transitions) -> None:
        is_to_go = "return_to_go" in batch.extra
        returns = batch.needed("return_to_go" if is_to_go else "running_return", "xqc")
        self._update_moments(returns.double())
        divisor = (self.variance.clamp(min=0) + 1e-8).sqrt_()
        if self.limit is not None:
            if is_to_go:
                largest = _continued(returns, batch.needed("final_discount", "xqc")).abs().max()
            else:
                largest = returns.abs().max().maximum(self._average_value(batch))
            self.largest.copy_(self.largest.maximum(self.learner_group.largest(largest.double())))
            divisor = divisor.maximum(self.largest / self.limit)
        self.divisor.copy_(divisor)

    def _update_moments(self, returns: Tensor) -> None:
        share = self.batches.add_(1).clamp(max=MEMORY).reciprocal_()
        apart = returns - self.mean
        offset, spread = self.learner_group.means([apart.mean(), apart.square().mean()])
        move = offset * share
        self.mean.add_(move)
        self.variance.lerp_(spread, share).sub_(move * move)

    def _average_value(self, batch: Transitions) -> Tensor:
        """A low estimate of |v|, where v = mean(reward + discount · v). It needs no more than each env's first step."""
        means = [batch.reward.mean(), batch.reward.square().mean(), batch.discount.mean()]
        reward, square, discount = self.learner_group.means(means)
        error = ((square - reward.square()).clamp(min=0) / (len(batch.reward) * self.learner_group.size)).sqrt()
        return (reward.abs() - STANDARD_ERRORS * error) / (1 - discount).clamp(min=LEAST_ENDING)


def _continued(returns_to_go: Tensor, final_discounts: Tensor) -> Tensor:
    """The returns if each episode that was cut off went on from a state of average value."""
    # The average value v solves v = mean(returns_to_go + final_discounts · v).
    average = returns_to_go.mean() / (1 - final_discounts.mean()).clamp(min=LEAST_ENDING)
    return returns_to_go + final_discounts * average
