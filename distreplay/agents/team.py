"""What an agent needs to learn as one of several copies that must stay equal."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


class Team:
    """A team of one. Every copy makes the same calls in the same order."""

    size = 1

    def means(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each tensor's mean over the copies. They are of one dtype, and are left as they were."""
        return tensors

    def mean(self, tensor: Tensor) -> Tensor:
        return self.means([tensor])[0]

    def largest(self, values: Sequence[float]) -> Sequence[float]:
        """Each number's maximum over the copies."""
        return values


ALONE = Team()
