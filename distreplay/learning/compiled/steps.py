"""Adam's step and the targets' move, each as one operator for all of its tensors. steps.cpp computes them.

Written out for each tensor, they would be half of what the compiler has to do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch._inductor.virtualized import V

from distreplay.agents.optimizers import NEGLIGIBLE

_DTYPES = torch.float32, torch.float64


@torch.library.custom_op("distreplay::adam", mutates_args=["params", "firsts", "seconds"])
def adam(
    params: list[Tensor],
    grads: list[Tensor],
    firsts: list[Tensor],
    seconds: list[Tensor],
    counts: list[Tensor],
    numbers: list[Tensor],
    decoupled: bool,
    negligible: float,
) -> None:
    """`numbers` are scalars: the rate, the two betas, eps, and any weight decay. A `negligible` moment becomes 0."""
    lr, beta1, beta2, eps, *decay = map(float, numbers)
    kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
    options: dict[str, Any] = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": sum(decay)}
    kernel(params, grads, firsts, seconds, [], counts, **options, amsgrad=False, maximize=False)
    for moment in (*firsts, *seconds):
        moment.copy_(moment.hardshrink(negligible))


@torch.library.custom_op("distreplay::move", mutates_args=["targets"])
def move(targets: list[Tensor], sources: list[Tensor], rate: Tensor) -> None:
    torch._foreach_lerp_(targets, sources, float(rate))


def _read_old_values_first(op: Any) -> None:
    """Inductor puts pointwise steps off until they are needed. Those that read an old weight must come before `op`.

    It sees to that itself only after it has placed the call, so that a TD error would have the new bias in it.
    """
    lowering.make_fallback(op, lowering.constrain_to_fake_tensors)
    call = lowering.lowerings[op]

    def lower(*args: Any) -> Any:
        for parameter, given in zip(op._schema.arguments, args, strict=True):
            if parameter.alias_info:
                for tensor in given:
                    tensor.realize()
                    V.graph.mark_buffer_mutated(tensor.get_name())
        return call(*args)

    lowering.lowerings[op] = lower


_read_old_values_first(torch.ops.distreplay.adam.default)
_read_old_values_first(torch.ops.distreplay.move.default)


def fused_adam(decoupled: bool) -> Callable[..., None]:
    """Return what stands for torch's fused Adam or AdamW. A weight decay of 0 is a float, and the rest are tensors."""

    def step(*lists: list[Tensor], lr: Any, beta1: Any, beta2: Any, eps: Any, **options: Any) -> None:
        params, grads, firsts, seconds, _, counts = lists
        numbers = [lr, beta1, beta2, eps]
        if isinstance(decay := options.pop("weight_decay"), Tensor):
            numbers.append(decay)
        if unknown := [name for name, value in options.items() if value is not None and value is not False]:
            raise NotImplementedError(f"Adam's option {unknown[0]} is not compiled")
        if not _line_up(params, firsts, seconds):
            raise NotImplementedError("Adam is compiled only for dense weights in float32 or float64")
        grads = [_laid_out(grad, param) for grad, param in zip(grads, params, strict=True)]
        adam(params, grads, firsts, seconds, counts, numbers, decoupled, NEGLIGIBLE)

    return step


def lerp_each(targets: list[Tensor], sources: list[Tensor], rate: float | Tensor) -> None:
    if isinstance(rate, Tensor) and _line_up(targets, sources):
        move(targets, sources, rate)
        return
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, rate)


def _line_up(*lists: list[Tensor]) -> bool:
    """Whether the kernels may walk the memory of each row of tensors in step."""
    for first, *others in zip(*lists, strict=True):
        reach = 1 + sum((size - 1) * stride for size, stride in zip(first.shape, first.stride(), strict=True))
        if first.dtype not in _DTYPES or (first.numel() and reach != first.numel()):
            return False
        if any(_layout(x) != _layout(first) for x in others):
            return False
    return True


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    return x if _layout(x) == _layout(like) else torch.empty_like(like).copy_(x)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
