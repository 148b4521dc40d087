"""Operations that the compiler would call as they are, written out so that it fuses them with their neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order

from distreplay.learning.compiled.product import product, suits


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """A matrix product, plus any bias. BLAS is slow where a side is 1, as in a critic's last layer."""
    if a.shape[-1] == 1:
        out = a * b
    elif 1 in (a.shape[-2], b.shape[-1]) and a.dtype == torch.float32:
        out = (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    elif not suits(a, b):
        out = a @ b
    elif bias is not None and bias.shape[-2:] in ((b.shape[-1],), (1, b.shape[-1])):
        return product(a, b, bias, None, False, a.dtype == torch.bfloat16)
    else:
        out = product(a, b, None, None, False, a.dtype == torch.bfloat16)
    return out if bias is None else out + bias


def _affine(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if alpha == beta == 1:
        return _product(a, b, bias)
    return _product(a, b) * alpha + bias * beta if beta else _product(a, b) * alpha


def _adam(decoupled: bool) -> Callable[..., None]:
    """Its numbers are scalar tensors. What follows from them is worked out once, in float64 as torch does."""

    def step(*lists: list[Tensor], lr: Any, beta1: Tensor, beta2: Tensor, eps: Tensor, **options: Any) -> None:
        params, grads, firsts, seconds, _, counts = lists
        decay = options.pop("weight_decay")
        decays = isinstance(decay, Tensor)  # a decay of 0 stays a float
        if unknown := [name for name, value in options.items() if value is not None and value is not False]:
            raise NotImplementedError(f"Adam's option {unknown[0]} is not compiled")
        factors = {}
        for count in {id(count): count for count in counts}.values():
            size = lr / (1 - beta1 ** count.double())
            root = (1 - beta2 ** count.double()).rsqrt()
            numbers = [size, root, 1 - beta1, beta2, 1 - beta2, eps]
            if decays:
                numbers.append(1 - lr * decay if decoupled else decay)
            factors[id(count)] = _stored(torch.stack(numbers).float()).unbind()
        for param, grad, first, second, count in zip(params, grads, firsts, seconds, counts, strict=True):
            size, root, of_grad, of_second, of_square, least, *decaying = factors[id(count)]
            if decays and decoupled:
                param.mul_(decaying[0])
            elif decays:
                grad = grad + param * decaying[0]
            first.add_((grad - first) * of_grad)
            second.mul_(of_second).add_(grad * grad * of_square)
            param.sub_(size * first / (second.sqrt() * root + least))

    return step


def _stored(x: Tensor) -> Tensor:
    """Have `x` computed once, and not again for each element that reads it."""
    return force_stride_order(x, x.stride())


def _lerp(targets: list[Tensor], sources: list[Tensor], rate: float | Tensor) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, rate)


def _norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """A library cannot call this operation, so without it no update that clips its gradients would compile."""
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


REWRITES: dict[str, Callable[..., Any]] = {
    "mm.default": _product,
    "bmm.default": _product,
    "addmm.default": _affine,
    "baddbmm.default": _affine,
    "_fused_adam_.default": _adam(decoupled=False),
    "_fused_adam_.tensor_lr": _adam(decoupled=False),
    "_fused_adamw_.default": _adam(decoupled=True),
    "_fused_adamw_.tensor_lr": _adam(decoupled=True),
    "_foreach_lerp_.Scalar": _lerp,
    "_foreach_norm.Scalar": _norms,
    "_foreach_mul.Tensor": lambda tensors, factor: [x * factor for x in tensors],
}
