"""Layers that torsos and heads are made of. Each may be an ensemble's, with the members along its first axis."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distreplay.agents.learner_group import SINGLE_LEARNER
from distreplay.agents.networks.precision import MixedPrecision

# What batch norm normalises by. `train` is the batch's statistics too, and moves the running ones toward them.
Statistics = Literal["train", "batch", "running"]
Affine = tuple[Tensor, Tensor]  # a weight (inputs, outputs) and a bias (1, outputs)

MOMENTUM = 0.01  # the share of each batch in the running statistics, which Flax would write as 0.99

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # each may overwrite its argument
    "relu": lambda x: x.relu_(),
    "elu": F.elu,
    "silu": F.silu,
    "tanh": lambda x: x.tanh(),
}


def lead(members: int | None) -> tuple[int, ...]:
    return () if members is None else (members,)


def orthogonal(inputs: int, outputs: int, members: int | None) -> nn.Parameter:
    weight = torch.empty(*lead(members), inputs, outputs)
    for matrix in weight.view(-1, inputs, outputs):
        nn.init.orthogonal_(matrix)
    return nn.Parameter(weight)


class Linear(MixedPrecision):
    """An orthogonal matrix with no bias, for use before a norm. Only an `inner` one follows `precision`."""

    def __init__(self, inputs: int, outputs: int, members: int | None, inner: bool = True) -> None:
        super().__init__()
        self.weight = orthogonal(inputs, outputs, members)
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        if self.precision == torch.float32 or not self.inner:
            return torch.matmul(x, self.weight)
        return torch.matmul(x.to(self.precision), self.weight.to(self.precision)).float()


class Norm(nn.Module):
    """A normalisation, followed by a learned scale and bias."""

    def __init__(self, width: int, members: int | None, eps: float, bias: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.scale = nn.Parameter(torch.ones(*lead(members), 1, width))
        zeros = torch.zeros(*lead(members), 1, width)
        self.bias = nn.Parameter(zeros) if bias else nn.Buffer(zeros, persistent=False)

    def normalize_weights(self) -> None:
        """Bring the joined scale and bias back to their first length, √width."""
        factor = (self.scale.square() + self.bias.square()).mean(-1, keepdim=True).rsqrt_()
        self.scale.mul_(factor)
        self.bias.mul_(factor)


class LayerNorm(Norm):
    def forward(self, x: Tensor, statistics: Statistics) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(x, x.shape[-1:], eps=self.eps), self.scale)


class BatchNorm(Norm):
    """Normalises each unit over the rows.

    Each of several learners normalises by its own batch. They average the running statistics, and so stay equal.
    """

    def __init__(self, width: int, members: int | None, eps: float, bias: bool = True) -> None:
        super().__init__(width, members, eps, bias)
        self.learner_group = SINGLE_LEARNER
        self.mean = nn.Buffer(torch.zeros_like(self.scale))
        self.variance = nn.Buffer(torch.ones_like(self.scale))

    def forward(self, x: Tensor, statistics: Statistics) -> Tensor:
        if statistics == "running":
            return torch.addcmul(self.bias, x - self.mean, self.scale * (self.variance + self.eps).rsqrt_())
        out, mean, variance = _ByBatch.apply(x, self.scale, self.bias, self.eps)
        if statistics == "train":
            for running, now in zip(
                (self.mean, self.variance), self.learner_group.means([mean, variance]), strict=True
            ):
                running.lerp_(now, MOMENTUM)
        return out


class _ByBatch(torch.autograd.Function):
    """Batch norm over the last axis but one, which torch's own cannot do. Its gradient takes fewer passes by hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        mean = x.mean(-2, keepdim=True)
        centred = x - mean
        variance = (centred * centred).mean(-2, keepdim=True)
        inverse = (variance + eps).rsqrt_()
        gain = scale * inverse
        ctx.save_for_backward(centred, inverse, gain)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return torch.addcmul(bias, centred, gain), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, Tensor, Tensor, None]:
        centred, inverse, gain = ctx.saved_tensors
        of_bias = grad.sum(-2, keepdim=True)
        of_scale = (grad * centred).sum(-2, keepdim=True) * inverse
        if not ctx.needs_input_grad[0]:
            return None, of_scale, of_bias, None
        rows = grad.shape[-2]
        of_x = (grad - of_bias / rows).addcmul_(centred, of_scale * inverse / -rows).mul_(gain)
        return of_x, of_scale, of_bias, None


class RMSNorm(nn.Module):
    def __init__(self, width: int, members: int | None, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.scale = nn.Parameter(torch.ones(*lead(members), 1, width))

    def forward(self, x: Tensor) -> Tensor:
        return x * ((x * x).mean(x.ndim - 1, True) + self.eps).rsqrt_() * self.scale

    def normalize_weights(self) -> None:
        self.scale.mul_(self.scale.square().mean(-1, keepdim=True).rsqrt_())


class NoisyLinear(nn.Module):
    """A linear layer with learned, factorised Gaussian noise on its weights (Fortunato et al. 2018)."""

    def __init__(self, inputs: int, outputs: int, noise: float) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight, self.bias = (nn.Parameter(torch.empty(n, outputs).uniform_(-bound, bound)) for n in (inputs, 1))
        self.weight_std, self.bias_std = (nn.Parameter(torch.full((n, outputs), noise * bound)) for n in (inputs, 1))

    def draw(self, noisy: bool) -> Affine:
        """The weight and the bias: with new noise, or their means."""
        if not noisy:
            return self.weight, self.bias
        inputs, outputs = self.weight.shape
        noise = torch.randn(inputs + outputs, device=self.weight.device)
        of_input, of_output = (noise.sign() * noise.abs().sqrt_()).split([inputs, outputs])
        weight = torch.addcmul(self.weight, self.weight_std, of_input[:, None] * of_output)
        return weight, torch.addcmul(self.bias, self.bias_std, of_output)
