"""Torsos: multilayer perceptrons, alone or as an ensemble that runs as one batched network."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from distreplay.agents.networks.precision import MixedPrecision
from distreplay.agents.tracing import tracing

WIDE = 128  # inputs from which `_OneOutput` saves more than it costs


class MLP(MixedPrecision):
    """A ReLU network, (B, inputs) to (B, outputs).

    With `members` it is that many networks, run as one batched product a layer: (B, inputs), or
    (members, B, inputs), to (members, B, outputs).
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, members: int | None = None) -> None:
        super().__init__()
        self.members = members
        lead = () if members is None else (members,)
        # A plain list, because looking parameters up in a module costs as much as a small product.
        self.layers: list[tuple[Tensor, Tensor]] = []
        for index, (fan_in, fan_out) in enumerate(pairwise((inputs, *hidden, outputs))):
            weight, bias = (
                nn.Parameter(torch.empty(*lead, rows, fan_out).uniform_(-(fan_in**-0.5), fan_in**-0.5))
                for rows in (fan_in, 1)
            )
            self.register_parameter(f"weight{index}", weight)
            self.register_parameter(f"bias{index}", bias)
            self.layers.append((weight, bias))

    def forward(self, x: Tensor) -> Tensor:
        if self.members is None:
            return _run(self.layers, x, self.precision)
        return _run(self.layers, x.expand(self.members, -1, -1), self.precision)

    @torch.no_grad()
    def start_at(self, value: float) -> None:
        """Make every output `value`, whatever the input."""
        weight, bias = self.layers[-1]
        weight.zero_()
        bias.fill_(value)

    def member(self, index: int, x: Tensor) -> Tensor:
        """Run only one member of the ensemble, and return its output (B, outputs)."""
        return _run([(weight[index], bias[index]) for weight, bias in self.layers], x, self.precision)


def _run(layers: list[tuple[Tensor, Tensor]], x: Tensor, precision: torch.dtype) -> Tensor:
    """Run the layers. The first and last stay in float32: they are cheap, and states and values need its digits."""
    affine, mixed = torch.addmm if x.ndim == 2 else torch.baddbmm, precision != torch.float32
    for index, (weight, bias) in enumerate(layers[:-1]):
        if mixed and index:
            x, weight, bias = x.to(precision), weight.to(precision), bias.to(precision)
        x = affine(bias, x, weight).relu_()
    weight, bias = layers[-1]
    x = x.float() if mixed else x
    if weight.shape[-1] == 1 and x.is_cpu and x.shape[-1] >= WIDE and not tracing():
        return _OneOutput.apply(bias, x, weight)
    return affine(bias, x, weight)


class _OneOutput(torch.autograd.Function):
    """A linear layer with one output, computed on rows. BLAS is up to ten times as slow on autograd's columns."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return (_as_row(weight) @ x.mT).add_(bias).view(*x.shape[:-1], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return grad.sum(-2, True), grad * _as_row(weight), (_as_row(grad) @ x).view_as(weight)


def _as_row(column: Tensor) -> Tensor:
    return column.view(*column.shape[:-2], 1, -1)
