"""The random streams that envs and agents draw from without being handed one."""

from contextlib import ExitStack

import torch

from distreplay.agents.random_stream import TorchStream, seed_gpus
from distreplay.envs.randomness import GlobalRandom, seed_globals


class Streams:
    """Inside `with`, the global generators of Python, NumPy and torch are this loop's own."""

    def __init__(self, seed: int, torch_stream: TorchStream | None = None) -> None:
        self._globals = GlobalRandom(seed)
        self._torch = torch_stream or TorchStream(seed)
        self._entered = ExitStack()

    def __enter__(self) -> None:
        self._entered.enter_context(self._globals)
        self._entered.enter_context(self._torch)

    def __exit__(self, *_: object) -> None:
        self._entered.close()


def seed_all(seed: int) -> None:
    """Seed all three. Call it only inside `Streams`."""
    seed_globals(seed)
    torch.default_generator.manual_seed(seed)
    seed_gpus(seed)
