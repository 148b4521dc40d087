"""Operations that the compiler would call as they are, written out so that it fuses them with their neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distreplay.learning.compiled.product import product, suits
from distreplay.learning.compiled.steps import fused_adam, lerp_each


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


def _norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """A library cannot call this operation, so without it no update that clips its gradients would compile."""
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


REWRITES: dict[str, Callable[..., Any]] = {
    "mm.default": _product,
    "bmm.default": _product,
    "addmm.default": _affine,
    "baddbmm.default": _affine,
    "_fused_adam_.default": fused_adam(decoupled=False),
    "_fused_adam_.tensor_lr": fused_adam(decoupled=False),
    "_fused_adamw_.default": fused_adam(decoupled=True),
    "_fused_adamw_.tensor_lr": fused_adam(decoupled=True),
    "_foreach_lerp_.Scalar": lerp_each,
    "_foreach_norm.Scalar": _norms,
    "_foreach_mul.Tensor": lambda tensors, factor: [x * factor for x in tensors],
}
