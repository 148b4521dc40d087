"""Taking an update back, so that it can be made again in another way."""

from collections.abc import Iterable
from types import ModuleType

import torch
from torch import Tensor


class Snapshot:
    """Copies of some tensors and of the random state. `random` is `torch`, or `torch.cuda` for a GPU's generator."""

    def __init__(self, tensors: Iterable[Tensor] = (), random: ModuleType = torch) -> None:
        self.tensors = list(tensors)
        self.values = [x.detach().clone() for x in self.tensors]
        self._random = random
        self._random_state = random.get_rng_state()

    def add(self, x: Tensor) -> None:
        self.tensors.append(x)
        self.values.append(x.detach().clone())

    @torch.no_grad()
    def restore(self) -> None:
        # Backwards, so that where two tensors overlap, the earlier copy wins.
        for x, value in zip(self.tensors[::-1], self.values[::-1], strict=True):
            if not torch.equal(x, value):  # a constant may be a view that cannot be written
                x.copy_(value)
        self._random.set_rng_state(self._random_state)
