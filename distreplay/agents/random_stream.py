"""Giving each loop its own torch random stream."""

import torch


class TorchStream:
    """A random stream that torch draws from inside `with`, so that loops in one process stay independent.

    That holds on the GPUs too, whose generators torch lists once the process has used one. `state` is the CPU's.
    """

    def __init__(self, seed: int) -> None:
        self.state = torch.Generator().manual_seed(seed).get_state()
        self._seed = seed
        self._gpu_states: list[torch.Tensor] = []

    def __enter__(self) -> None:
        self._outer = torch.get_rng_state()
        self._outer_gpus = _gpu_states()
        torch.set_rng_state(self.state)
        if self._gpu_states:
            _set_gpu_states(self._gpu_states)
        else:
            seed_gpus(self._seed)

    def __exit__(self, *_: object) -> None:
        self.state = torch.get_rng_state()
        self._gpu_states = _gpu_states() if self._outer_gpus else []  # at a first use, torch chose the seed
        torch.set_rng_state(self._outer)
        _set_gpu_states(self._outer_gpus)


def seed_gpus(seed: int) -> None:
    """Seed the GPUs' generators. Unlike `torch.cuda.manual_seed_all`, it leaves nothing to be done at a first use."""
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


def _gpu_states() -> list[torch.Tensor]:
    return [generator.get_state() for generator in torch.cuda.default_generators]


def _set_gpu_states(states: list[torch.Tensor]) -> None:
    for generator, state in zip(torch.cuda.default_generators, states, strict=False):
        generator.set_state(state)
