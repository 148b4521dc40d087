"""Replaying an agent's `act` as a flat list of NumPy calls on fixed arrays, much as a CUDA graph replays kernels.

A small network spends most of `act` in torch's dispatch, the more so when an env's step has just emptied the CPU's
caches. So one real call is recorded. Its tensors are kept as the arrays that every later call writes to: views then
need no call at all, and the weights are the agent's own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distreplay.agents.base import Agent

Call = Callable[[], object]

_QUERIES = {"__get__", "__len__", "dim", "size", "_set_grad_enabled"}  # they read no values
_VIEWS = {"view", "reshape", "split", "chunk", "squeeze", "__getitem__", "to", "float", "double", "long"}


class NotRecordable(Exception):
    """`act` does something that has no NumPy form here, such as a convolution or a branch on a value."""


class ActGraph:
    """The exploring `act` of an agent on the CPU, for batches shaped like `obs`. Its noise comes from `rng`.

    The agent must keep no state outside its tensors, and must load weights in place.
    """

    def __init__(self, agent: Agent, obs: Mapping[str, np.ndarray], rng: np.random.Generator) -> None:
        self._inputs = {path: rows.copy() for path, rows in obs.items()}
        tensors = {path: torch.from_numpy(rows) for path, rows in self._inputs.items()}
        with torch.no_grad(), _Recording(rng) as recording:
            actions = agent.act(tensors, True)
        self._calls, self._actions = recording.calls, actions.numpy()

    def __call__(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the actions, in an array that the next call overwrites."""
        for path, rows in self._inputs.items():
            rows[...] = obs[path]
        for call in self._calls:
            call()
        return self._actions


class _Recording(TorchFunctionMode):
    """Lets each torch function run, and notes the calls that write the same result into the same memory."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._rng = rng

    def __torch_function__(self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        name, result = func.__name__, func(*args, **(kwargs or {}))
        if name in _QUERIES and not isinstance(result, Tensor):
            return result
        first = result[0] if isinstance(result, tuple | list) else result
        if name in _VIEWS and first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
            return result
        if name == "randn_like":
            out = result.numpy()
            self.calls.append(partial(self._rng.standard_normal, None, out.dtype, out))
            return result
        if (form := _FORMS.get(name.strip("_"))) is None:
            raise NotRecordable(name)
        try:
            self.calls += form(*map(_arrays, (result, *args)), **(kwargs or {}))
        except TypeError as error:  # an argument that the form does not take
            raise NotRecordable(name) from error
        return result


def _arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_arrays(item) for item in value]
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _ufunc(ufunc: np.ufunc, out: np.ndarray, *operands: Any) -> list[Call]:
    """A Python number becomes a whole array, which NumPy is quickest with."""
    like = operands[0]
    full = [x if isinstance(x, np.ndarray) else np.full_like(like, x, np.result_type(like, x)) for x in operands]
    return [partial(ufunc, *full, out=out)]


def _clamp(out: np.ndarray, x: np.ndarray, min_val: Any, max_val: Any, inplace: bool = False) -> list[Call]:
    return _ufunc(np.maximum, out, x, min_val) + _ufunc(np.minimum, out, out, max_val)


def _addmm(out: np.ndarray, bias: np.ndarray, x: np.ndarray, weight: np.ndarray) -> list[Call]:
    return [partial(np.dot, x, weight, out), *_ufunc(np.add, out, out, bias)]


def _addcmul(out: np.ndarray, x: np.ndarray, first: np.ndarray, second: np.ndarray) -> list[Call]:
    product = np.empty_like(out)
    return _ufunc(np.multiply, product, first, second) + _ufunc(np.add, out, x, product)


def _add(out: np.ndarray, x: np.ndarray, other: Any, *, alpha: float = 1) -> list[Call]:
    return _ufunc(np.add, out, x, other) if alpha == 1 else _addcmul(out, x, other, alpha)  # type: ignore[arg-type]


def _mean(out: np.ndarray, x: np.ndarray, dim: int, keepdim: bool) -> list[Call]:
    if (x.ndim, dim, keepdim) != (2, 1, True):
        raise NotRecordable("mean")
    return [partial(np.dot, x, np.full((x.shape[1], 1), 1 / x.shape[1], x.dtype), out)]


def _cast(out: np.ndarray, x: np.ndarray, dtype: torch.dtype | None = None) -> list[Call]:
    return [partial(out.__setitem__, ..., x)]


# By a torch function's name, without its underscores. Each takes the result's array, then the function's arguments.
_FORMS: dict[str, Callable[..., list[Call]]] = {
    **dict.fromkeys(("to", "float", "double", "long"), _cast),
    **dict.fromkeys(("clamp", "hardtanh"), _clamp),
    "addmm": _addmm,
    "addcmul": _addcmul,
    "add": _add,
    "mean": _mean,
    "sub": partial(_ufunc, np.subtract),
    "mul": partial(_ufunc, np.multiply),
    "eq": partial(_ufunc, np.equal),
    "exp": partial(_ufunc, np.exp),
    "tanh": partial(_ufunc, np.tanh),
    "round": partial(_ufunc, np.rint),
    "relu": lambda out, x: _ufunc(np.maximum, out, x, 0),
    "argmax": lambda out, x, dim: [partial(x.argmax, dim, out)],
    "cat": lambda out, parts, dim: [partial(np.concatenate, parts, dim, out)],
    "index_select": lambda out, x, dim, index: [partial(x.take, index, dim, out)],
}
