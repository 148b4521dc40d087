"""Heads for the distribution of a return: over fixed atoms, at fixed quantiles, or at quantiles drawn anew."""

import math

import torch
from torch import Tensor, nn

from distreplay.agents.networks.layers import ACTIVATIONS, Affine, NoisyLinear
from distreplay.agents.networks.precision import MixedPrecision
from distreplay.agents.networks.settings import COSINES

FIXED_POINT = 2.0**60  # a probability of 1, as an integer


class Categorical(nn.Module):
    """Reads the last axis as logits over `width` evenly spaced atoms (Bellemare et al. 2017)."""

    def __init__(self, width: int, low: float, high: float) -> None:
        super().__init__()
        self.width = width
        self.low = low
        self.high = high
        self.atoms = nn.Buffer(torch.linspace(low, high, width), persistent=False)

    def value(self, logits: Tensor) -> Tensor:
        return self.mean(logits.softmax(-1))

    def mean(self, probabilities: Tensor) -> Tensor:
        return (probabilities * self.atoms).sum(-1)

    def project(self, probabilities: Tensor, moved: Tensor) -> Tensor:
        """Split the probability (B, width) of each `moved` atom between the two atoms around it."""
        place = (moved.clamp(self.low, self.high) - self.low) * ((self.width - 1) / (self.high - self.low))
        below = place.floor().clamp_(max=self.width - 2)  # so that an atom hit exactly keeps all of its mass
        upper = probabilities * (place - below).clamp_(max=1)
        # A NaN must come out as one, not as an index.
        index = below.nan_to_num(0).long()
        shares = torch.cat([probabilities - upper, upper], 1)
        return _add_shares(torch.zeros_like(probabilities), torch.cat([index, index + 1], 1), shares)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """The cross-entropy (..., B) with the probabilities `target`."""
        return -(target * logits.log_softmax(-1)).sum(-1)


def _add_shares(zeros: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    """Add each row's shares of 1 into their places. A GPU adds in any order, so there they are added as integers."""
    if zeros.is_cpu:
        return zeros.scatter_add_(1, index, shares)
    sums = zeros.long().scatter_add_(1, index, (shares * FIXED_POINT).long())
    return sums / FIXED_POINT + 0 * shares.sum(1, keepdim=True)  # a NaN must come out as one


class Quantiles(nn.Module):
    """Reads the last axis as `width` quantiles, at the middles of equal shares (Dabney et al. 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.levels = nn.Buffer((torch.arange(width) + 0.5) / width, persistent=False)

    def value(self, quantiles: Tensor) -> Tensor:
        return quantiles.mean(-1)

    def loss(self, quantiles: Tensor, targets: Tensor) -> Tensor:
        """The quantile Huber loss (..., B) against samples (B, K) of the target, averaged over all pairs."""
        return quantile_loss(quantiles, self.levels, targets).mean(-1)


class ImplicitQuantiles(MixedPrecision):
    """Features to each action's quantiles at any levels (IQN, Dabney et al. 2018), by two noisy dueling streams."""

    def __init__(self, features: int, hidden: int, actions: int, noise: float, activation: str = "relu") -> None:
        super().__init__()
        self.activation = activation
        self.frequencies = nn.Buffer(math.pi * torch.arange(COSINES), persistent=False)
        self.embedding = nn.Linear(COSINES, features)
        self.value, self.advantage = (
            nn.ModuleList([NoisyLinear(features, hidden, noise), NoisyLinear(hidden, outputs, noise)])
            for outputs in (1, actions)
        )

    def draw(self, noisy: bool) -> list[Affine]:
        """The streams' weights for `forward`: with new noise, or with none. Several passes may share a draw."""
        return [layer.draw(noisy) for layer in self.modules() if isinstance(layer, NoisyLinear)]

    def forward(self, features: Tensor, levels: Tensor, weights: list[Affine]) -> Tensor:
        """Features (B, F) and levels (B, N) in 0..1 to quantiles (B, actions, N)."""
        embedded = self.embedding((levels.reshape(-1, 1) * self.frequencies).cos_()).relu_()
        x = (embedded.view(*levels.shape, -1) * features[:, None]).flatten(0, 1)
        value = self._stream(x, *weights[:2])
        advantage = self._stream(x, *weights[2:])
        return (advantage + (value - advantage.mean(1, keepdim=True))).view(*levels.shape, -1).mT

    def _stream(self, x: Tensor, first: Affine, last: Affine) -> Tensor:
        x, weight, bias = (part.to(self.precision) for part in (x, *first))
        return torch.addmm(last[1], ACTIVATIONS[self.activation](torch.addmm(bias, x, weight)).float(), last[0])


def quantile_loss(quantiles: Tensor, levels: Tensor, targets: Tensor) -> Tensor:
    """Each quantile's |τ - 1[δ < 0]|·Huber(δ), averaged over the targets, where δ = target - quantile.

    `quantiles` and the result are (..., B, N), `levels` is (N,) or (B, N), and `targets` is (B, K).
    """
    # The gradient is written out, so that autograd keeps no tensor of all the pairs.
    with torch.no_grad():
        error = targets[:, :, None] - quantiles.unsqueeze(-2)
        levels = levels.unsqueeze(-2)
        slope = error.clamp(-1, 1)
        pull = slope.clamp(max=0).mul_(1 - 2 * levels).addcmul_(slope, levels)
        loss = error.add_(slope, alpha=-0.5).mul_(pull).mean(-2)
    return loss - (quantiles - quantiles.detach()) * pull.mean(-2)
