"""The reductions that keep an agent's copies equal when several learners train in data parallel."""

from collections.abc import Sequence

from torch import Tensor


class LearnerGroup:
    """A group of one learner, whose reductions change nothing. `learning.distributed` has the one for several.

    Every learner must make the same calls in the same order.
    """

    size = 1

    def means(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return each tensor's mean over the learners. The tensors must share a dtype, and are not changed."""
        return tensors

    def mean(self, tensor: Tensor) -> Tensor:
        return self.means([tensor])[0]

    def largest(self, tensor: Tensor) -> Tensor:
        """Return a tensor's maximum over the learners, on its device."""
        return tensor

    def maxima(self, values: Sequence[float]) -> Sequence[float]:
        """Return each number's maximum over the learners."""
        return values


SINGLE_LEARNER = LearnerGroup()
