"""Target networks, updated by Polyak averaging."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

Net = TypeVar("Net", bound=nn.Module)


class TargetNetworks:
    """Frozen copies of networks. `add` makes one, and `move` takes all of them a step toward their originals."""

    def __init__(self) -> None:
        self.online: list[Tensor] = []
        self.targets: list[Tensor] = []

    def add(self, network: Net) -> Net:
        target = copy.deepcopy(network).requires_grad_(False)
        self.online += network.parameters()
        self.targets += target.parameters()
        return target

    @torch.no_grad()
    def move(self, rate: float) -> None:
        torch._foreach_lerp_(self.targets, self.online, rate)
