"""Walking over the tensors of a batch or an update."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor


def each_tensor(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """`value` with `function` applied to the tensors (or arrays of `kind`) in its dataclasses, dicts and tuples."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: each_tensor(function, part, kind) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(each_tensor(function, part, kind) for part in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: each_tensor(function, getattr(value, f.name), kind) for f in fields(value)})
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in the dataclasses, dicts and tuples of `value`, in order."""
    if isinstance(value, Tensor):
        return [value]
    if value is None:
        return []
    if not isinstance(value, tuple):
        value = (value if isinstance(value, dict) else vars(value) if is_dataclass(value) else {}).values()
    return [x for part in value for x in tensors_in(part)]
