"""Giving each loop its own torch random stream."""

import torch


class TorchStream:
    """A random stream that torch draws from inside `with`, so that loops in one process stay independent."""

    def __init__(self, seed: int) -> None:
        self.state = torch.Generator().manual_seed(seed).get_state()

    def __enter__(self) -> None:
        self._outer = torch.get_rng_state()
        torch.set_rng_state(self.state)

    def __exit__(self, *_: object) -> None:
        self.state = torch.get_rng_state()
        torch.set_rng_state(self._outer)
