"""Torsos: networks from a vector to the outputs that a head reads, alone or as an ensemble that runs as one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from distreplay.agents.networks.layers import (
    ACTIVATIONS,
    Affine,
    BatchNorm,
    LayerNorm,
    Linear,
    Norm,
    RMSNorm,
    Statistics,
    lead,
    orthogonal,
)
from distreplay.agents.networks.precision import MixedPrecision
from distreplay.agents.networks.settings import EXPANSION, TorsoSettings
from distreplay.agents.tracing import tracing

WIDE = 128  # inputs from which `_OneOutput` saves more than it costs


class Torso(MixedPrecision):
    """Hidden layers and then a linear one, (B, inputs) to (B, outputs).

    With `members` it is that many networks, run as one batched product a layer: (B, inputs), or
    (members, B, inputs), to (members, B, outputs).

    Unless a call names its `statistics`, batch norm uses the batch's in a pass that an update differentiates, and
    the running ones in all others: targets, priorities and acting.
    """

    last: Affine

    def __init__(self, members: int | None, activation: str) -> None:
        super().__init__()
        self.members = members
        self.activation = activation

    def forward(self, x: Tensor, statistics: Statistics | None = None) -> Tensor:
        return self.output(self.features(x, statistics))

    def features(self, x: Tensor, statistics: Statistics | None = None) -> Tensor:
        """The last hidden layer."""
        statistics = statistics or ("train" if self.training and torch.is_grad_enabled() else "running")
        return self._hidden(x if self.members is None else x.expand(self.members, -1, -1), statistics)

    def output(self, features: Tensor) -> Tensor:
        return _output(self.last, features)

    def member(self, index: int, x: Tensor) -> Tensor:
        """The output (B, outputs) of one member of the ensemble, with running statistics."""
        return self(x, "running")[index]

    @torch.no_grad()
    def start_at(self, value: float) -> None:
        """Make every output `value`, whatever the input."""
        weight, bias = self.last
        weight.zero_()
        bias.fill_(value)

    @torch.no_grad()
    def normalize_weights(self, output: bool = True) -> None:
        """Scale the weights into each unit to length 1, and with `output` those of the last layer. Biases stay free."""
        for name, weight in self.named_parameters():
            if "weight" in name and (output or weight is not self.last[0]):
                weight.mul_(weight.square().sum(-2, keepdim=True).add_(1e-24).rsqrt_())

    def _hidden(self, x: Tensor, statistics: Statistics) -> Tensor:
        raise NotImplementedError

    def _add_output(self, inputs: int, outputs: int) -> None:
        self.weight = orthogonal(inputs, outputs, self.members)
        self.bias = nn.Parameter(torch.zeros(*lead(self.members), 1, outputs))
        self.last = self.weight, self.bias


class MLP(Torso):
    """Linear layers, each with its activation."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, members: int | None = None, activation: str = "relu"
    ) -> None:
        super().__init__(members, activation)
        # A plain list, because looking parameters up in a module costs as much as a small product.
        self.layers: list[Affine] = []
        for index, (fan_in, fan_out) in enumerate(pairwise((inputs, *hidden, outputs))):
            weight, bias = (
                nn.Parameter(torch.empty(*lead(members), rows, fan_out).uniform_(-(fan_in**-0.5), fan_in**-0.5))
                for rows in (fan_in, 1)
            )
            self.register_parameter(f"weight{index}", weight)
            self.register_parameter(f"bias{index}", bias)
            self.layers.append((weight, bias))
        self.last = self.layers[-1]

    def member(self, index: int, x: Tensor) -> Tensor:
        *hidden, last = ((weight[index], bias[index]) for weight, bias in self.layers)
        return _output(last, self._run(hidden, x))

    def _hidden(self, x: Tensor, statistics: Statistics) -> Tensor:
        return self._run(self.layers[:-1], x)

    def _run(self, layers: list[Affine], x: Tensor) -> Tensor:
        """The first layer stays in float32, as the last does: they are cheap, and states and values need its digits."""
        affine = torch.addmm if x.ndim == 2 else torch.baddbmm
        precision = self.precision
        activate = ACTIVATIONS[self.activation]
        mixed = precision != torch.float32
        for index, (weight, bias) in enumerate(layers):
            if mixed and index:
                x = x.to(precision)
                weight = weight.to(precision)
                bias = bias.to(precision)
            x = activate(affine(bias, x, weight))
        return x.float() if mixed else x


class LayerNormMLP(Torso):
    """Each hidden layer is linear, a norm, and the activation."""

    norm: type[Norm] = LayerNorm
    eps = 1e-5

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, members: int | None = None, activation: str = "relu"
    ) -> None:
        super().__init__(members, activation)
        widths = (inputs, *hidden)
        self.linears = nn.ModuleList(Linear(*pair, members, inner=i > 0) for i, pair in enumerate(pairwise(widths)))
        self.norms = nn.ModuleList(self.norm(width, members, self.eps) for width in hidden)
        self._add_output(widths[-1], outputs)

    def _hidden(self, x: Tensor, statistics: Statistics) -> Tensor:
        for linear, norm in zip(self.linears, self.norms, strict=True):
            x = ACTIVATIONS[self.activation](norm(linear(x), statistics))
        return x


class BatchNormMLP(LayerNormMLP):
    """XQC's torso: batch norm on the inputs, and before each activation."""

    norm = BatchNorm
    eps = 1e-3

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, members: int | None = None, activation: str = "relu"
    ) -> None:
        super().__init__(inputs, hidden, outputs, members, activation)
        # The next norm would cancel a bias. Its gradient would be rounding alone, which Adam turns into whole steps.
        self.input_norm = BatchNorm(inputs, members, self.eps, bias=False)

    def _hidden(self, x: Tensor, statistics: Statistics) -> Tensor:
        return super()._hidden(self.input_norm(x, statistics), statistics)


class ResidualMLP(Torso):
    """FlashSAC's torso: batch norm, a linear layer, a residual block for each of `hidden`, and RMS norm."""

    eps = 1e-5

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, members: int | None = None, activation: str = "relu"
    ) -> None:
        super().__init__(members, activation)
        width = hidden[0]
        self.input_norm = BatchNorm(inputs, members, self.eps)
        self.embedding = Linear(inputs, width, members, inner=False)
        widths = (width, *(EXPANSION * width, width) * len(hidden))
        self.linears = nn.ModuleList(Linear(*pair, members) for pair in pairwise(widths))
        self.norms = nn.ModuleList(BatchNorm(each, members, self.eps) for each in widths[1:])
        self.final_norm = RMSNorm(width, members, 1e-6)
        self._add_output(width, outputs)

    @torch.no_grad()
    def normalize_weights(self, output: bool = True) -> None:
        super().normalize_weights(output)
        for norm in self.modules():
            if isinstance(norm, Norm | RMSNorm):
                norm.normalize_weights()

    def _hidden(self, x: Tensor, statistics: Statistics) -> Tensor:
        x = inner = self.embedding(self.input_norm(x, statistics))
        for index, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
            inner = ACTIVATIONS[self.activation](norm(linear(inner), statistics))
            if index % 2:
                x = inner = x + inner
        return self.final_norm(x)


# By the names that `agent.torso` takes. `MLPShape` counts their parameters without torch.
TORSOS: dict[str, type[MLP | LayerNormMLP | ResidualMLP]] = {
    "mlp": MLP,
    "layer_norm": LayerNormMLP,
    "batch_norm": BatchNormMLP,
    "residual": ResidualMLP,
}


def make_torso(
    settings: TorsoSettings, inputs: int, outputs: int, members: int | None = None, hidden: Sequence[int] | None = None
) -> Torso:
    """Build the torso that an agent's settings name, with their `hidden` layers unless others are given."""
    hidden = settings.hidden if hidden is None else hidden
    return TORSOS[settings.torso](inputs, hidden, outputs, members, settings.activation)


def _output(layer: Affine, x: Tensor) -> Tensor:
    weight, bias = layer
    if weight.shape[-1] == 1 and x.is_cpu and x.shape[-1] >= WIDE and not tracing():
        return _OneOutput.apply(bias, x, weight)
    return (torch.addmm if x.ndim == 2 else torch.baddbmm)(bias, x, weight)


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
