"""The leaves of an observation that are not images, as one float vector."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.agents.base import Obs
from distreplay.agents.learner_group import SINGLE_LEARNER
from distreplay.agents.preprocessing.images import holds_pixels
from distreplay.agents.preprocessing.pixels import as_float
from distreplay.core.spaces import Leaf

CLIP = 5.0  # deviations
LEAST_DEVIATION = 0.01  # so that a constant dimension is not blown up when it first moves


class Flat(nn.Module):
    """A Box or MultiBinary leaf. Bytes that span 0..255, or that stand for floats in 0..1, become 0..1."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.width = leaf.low.size
        self.pixels = holds_pixels(leaf)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(x.shape[0], self.width)
        return as_float(x) if self.pixels else x.float()


class OneHot(nn.Module):
    """A Discrete or MultiDiscrete leaf: one output for each value of each of its elements."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        ranges = [np.arange(int(a), int(b) + 1) for a, b in zip(leaf.low.flat, leaf.high.flat, strict=True)]
        element = np.repeat(np.arange(len(ranges)), [len(values) for values in ranges])
        self.element = nn.Buffer(torch.from_numpy(element), persistent=False)
        self.value = nn.Buffer(torch.from_numpy(np.concatenate(ranges)), persistent=False)
        self.width = len(element)

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(x.shape[0], -1).long().index_select(1, self.element) == self.value).float()


class Normalizer(nn.Module):
    """Scales the `chosen` dimensions by the mean and deviation of all the rows that it has observed."""

    def __init__(self, chosen: Tensor) -> None:
        super().__init__()
        self.learner_group = SINGLE_LEARNER
        self.chosen = nn.Buffer(chosen, persistent=False)
        # Float64, since one batch soon moves the statistics by less than float32 can tell.
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(len(chosen), dtype=torch.float64))
        self.variance = nn.Buffer(torch.zeros(len(chosen), dtype=torch.float64))
        self.shift = nn.Buffer(torch.zeros(len(chosen)))
        self.scale = nn.Buffer(torch.ones(len(chosen)))

    def observe(self, x: Tensor) -> None:
        mean = self.mean
        variance = self.variance
        chosen = self.chosen
        rows = len(x) * self.learner_group.size
        apart = x.double() - mean
        share = rows / self.count.add_(rows)
        offset, spread = self.learner_group.means([apart.mean(0), apart.square_().mean(0)])
        move = offset * share
        mean.add_(move)
        variance.lerp_(spread, share).addcmul_(move, move, value=-1)
        self.shift.copy_(mean * chosen)
        self.scale.copy_(variance.clamp(min=LEAST_DEVIATION**2).rsqrt_().where(chosen, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift).mul_(self.scale).clamp_(-CLIP, CLIP)


class Vectors(nn.Module):
    """Joins leaves into (B, width). Only Box leaves are normalised: a rare one-hot would be blown up."""

    def __init__(self, leaves: Mapping[str, Leaf], normalize: bool) -> None:
        super().__init__()
        parts = [OneHot(leaf) if "discrete" in leaf.kind else Flat(leaf) for leaf in leaves.values()]
        self.paths = list(leaves)
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)
        is_box = np.repeat([leaf.kind == "box" for leaf in leaves.values()], [part.width for part in parts])
        self.normalizer = Normalizer(torch.from_numpy(is_box)) if normalize else None

    def forward(self, obs: Obs, observe: bool = False) -> Tensor:
        parts = [part.forward(obs[path]) for path, part in zip(self.paths, self.parts, strict=True)]
        x = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        normalizer = self.normalizer
        if normalizer is None:
            return x
        if observe:
            normalizer.observe(x)
        return normalizer(x)
