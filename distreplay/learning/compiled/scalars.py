"""The operations whose Python floats become inputs of a compiled update, so that another value needs no other build.

A float that is given to any other operation stays in the program, and so in the key of the cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LIFTED = "lifted."  # starts the name of an operation in a program, if scalar tensors stand for its floats
ADAM = "_fused_adam_", "_fused_adamw_"


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int) and factor == 1 else x * factor


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """One bound may be a tensor and the other an integer, which `torch.clamp` does not take."""
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


# By the names of ATen's operations. Each takes the same arguments, with a scalar tensor in the place of any float.
_FORMS: dict[str, Callable[..., Tensor]] = {
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": torch.mul,
    "div": torch.div,
    "addcmul": lambda x, y, z, value=1: x + y * value * z,
    "addcdiv": lambda x, y, z, value=1: x + y * value / z,
    "lerp": torch.lerp,
    "clamp": _clamp,
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "fill": lambda x, value: value.expand_as(x).clone(),
    "lt": torch.lt,
    "le": torch.le,
    "gt": torch.gt,
    "ge": torch.ge,
}


def scalar_type(name: str, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """The dtype of the tensors that stand for the floats in this call, or None if they must stay as they are."""
    packet = name.partition(".")[0]
    if packet in ADAM:
        return torch.float64
    if _stem(packet) not in _FORMS or "out" in kwargs:
        return None
    operands = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    # Among other dtypes, a scalar tensor would be promoted or rounded unlike a float.
    return dtypes.pop() if dtypes in ({torch.float32}, {torch.float64}) else None


def with_tensors(name: str) -> Callable[..., Any]:
    """The function that does what the operation of this name does, given scalar tensors for its floats."""
    packet = name.partition(".")[0]
    form = _FORMS[_stem(packet)]

    def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x.copy_(form(x, *args, **kwargs))

    single = in_place if packet.endswith("_") else form

    def for_each(tensors: list[Tensor], *args: Any, **kwargs: Any) -> list[Tensor] | None:
        columns = [arg if isinstance(arg, list) else [arg] * len(tensors) for arg in args]
        results = [single(*row, **kwargs) for row in zip(tensors, *columns, strict=True)]
        return None if single is in_place else results

    return for_each if packet.startswith("_foreach_") else single


def _stem(packet: str) -> str:
    return packet.removeprefix("_foreach_").removesuffix("_")
