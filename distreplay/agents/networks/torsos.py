"""The networks that the agents are made of."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distreplay.agents.settings import EncoderSettings
from distreplay.errors import InputError
from distreplay.imports import call_path, shape_of

Net = TypeVar("Net", bound=nn.Module)
WIDE = 128  # inputs from which `_OneOutput` saves more than it costs


class MLP(nn.Module):
    """A ReLU network, (B, inputs) to (B, outputs).

    With `members` it is that many networks, run as one batched product a layer: (B, inputs), or
    (members, B, inputs), to (members, B, outputs).
    """

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, members: int | None = None) -> None:
        super().__init__()
        self.members, self.precision = members, torch.float32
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
        """One member's output (B, outputs), at one member's cost."""
        return _run([(weight[index], bias[index]) for weight, bias in self.layers], x, self.precision)


def _run(layers: list[tuple[Tensor, Tensor]], x: Tensor, precision: torch.dtype) -> Tensor:
    """The first and last layers stay in float32: they are cheap, and states and values need its digits."""
    affine, mixed = torch.addmm if x.ndim == 2 else torch.baddbmm, precision != torch.float32
    for index, (weight, bias) in enumerate(layers[:-1]):
        if mixed and index:
            x, weight, bias = x.to(precision), weight.to(precision), bias.to(precision)
        x = affine(bias, x, weight).relu_()
    weight, bias = layers[-1]
    x = x.float() if mixed else x
    if weight.shape[-1] == 1 and x.is_cpu and x.shape[-1] >= WIDE:
        return _OneOutput.apply(bias, x, weight)
    return affine(bias, x, weight)


class _OneOutput(torch.autograd.Function):
    """A layer with one output. BLAS is up to ten times as fast on a row as on a column, which autograd gives it."""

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


class ConvEncoder(nn.Module):
    """Float images (B, depth, H, W) to latents (B, latent)."""

    def __init__(self, settings: EncoderSettings, depth: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.convs, self.precision = nn.Sequential(), torch.float32
        for channels, kernel, stride in zip(settings.channels, settings.kernels, settings.strides, strict=True):
            conv = nn.Conv2d(depth, channels, kernel, stride)
            # Torch's default shrinks the signal at each layer, until the biases drown a small object.
            nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
            nn.init.zeros_(conv.get_parameter("bias"))
            self.convs.extend([conv, nn.ReLU(inplace=True)])
            depth = channels
        height, width = settings.size_after(*size)
        ending = [nn.LayerNorm(settings.latent), nn.Tanh()] if settings.layer_norm else [nn.ReLU()]
        self.head = nn.Sequential(nn.Linear(depth * height * width, settings.latent), *ending)

    def forward(self, images: Tensor) -> Tensor:
        if self.precision == torch.float32:
            features = self.convs(images)
        else:
            with torch.autocast(images.device.type, self.precision, cache_enabled=False):
                features = self.convs(images).float()
        # Flattened channels last, the order that the feature map has in memory.
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


class Encoder(nn.Module):
    """Packed observations to features (B, width): each image's latent, then the vector as it is."""

    def __init__(self, settings: EncoderSettings, depths: dict[tuple[int, int], int], vector: int) -> None:
        super().__init__()
        self.towers = nn.ModuleList(ConvEncoder(settings, depth, size) for size, depth in depths.items())
        self.width = len(depths) * settings.latent + vector

    def forward(self, packed: Sequence[Tensor]) -> Tensor:
        parts = list(packed)
        for index, tower in enumerate(self.towers):
            parts[index] = tower(parts[index])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class OwnEncoder(nn.Module):
    """A user's module in place of `Encoder`. It is built from the shapes of the packed parts, and called on them."""

    def __init__(self, path: str, args: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.module = call_path(path, "agent.encoder.name", shapes, args)
        if not isinstance(self.module, nn.Module):
            raise InputError(f"agent.encoder.name {path} must give a torch.nn.Module, not {shape_of(self.module)}.")
        with torch.no_grad():
            out = self.module.eval()(*(torch.zeros(3, *shape) for shape in shapes.values()))
        if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 3:
            raise InputError(f"agent.encoder.name {path} must return shape (3, width) for 3 rows, not {shape_of(out)}.")
        self.width = out.shape[1]

    def forward(self, packed: Sequence[Tensor]) -> Tensor:
        return self.module(*packed)


class TargetNetworks:
    """Target networks: frozen copies that trail the networks they were made from."""

    def __init__(self) -> None:
        self.leaders: list[Tensor] = []
        self.copies: list[Tensor] = []

    def add(self, network: Net) -> Net:
        follower = copy.deepcopy(network).requires_grad_(False)
        self.leaders += network.parameters()
        self.copies += follower.parameters()
        return follower

    @torch.no_grad()
    def move(self, rate: float) -> None:
        torch._foreach_lerp_(self.copies, self.leaders, rate)


def trainable(*networks: nn.Module) -> Iterable[Tensor]:
    return (param for network in networks for param in network.parameters() if param.requires_grad)
