"""Replaying a torch function as a flat list of NumPy calls on fixed arrays, much as a CUDA graph replays kernels.

A small network spends most of its time in torch's dispatch, the more so when an env's step has just emptied the CPU's
caches. So one real call is recorded. Its tensors are kept as the arrays that every later call writes to: views then
need no call at all, and the weights are the agent's own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distreplay.core.jit import kernel

Call = partial[Any]

NOISE_BLOCK = 4096  # normal numbers that are drawn at a time
SMALL_PRODUCT = 100**3  # multiplications, up to which OpenBLAS does not first copy the weights

_QUERIES = {"__get__", "__len__", "dim", "size", "_set_grad_enabled"}  # they read no values
_VIEWS = {"__get__", "__getitem__", "view", "reshape", "split", "chunk", "squeeze", "to", "float", "double", "long"}


class NotRecordable(Exception):
    """The function does something that has no NumPy form here, such as a convolution or a branch on a value."""


class NumpyGraph:
    """A recorded call of `function`, which reads the CPU tensors `inputs`. The graph takes those over.

    The function must keep no state outside tensors, and any others that it reads, such as weights, must be changed
    only in place. Its noise comes from `rng`.
    """

    def __init__(self, function: Callable[[], Tensor], inputs: Sequence[Tensor], rng: np.random.Generator) -> None:
        with torch.no_grad(), _Recording(rng) as recording:
            result = function()
        self._inputs = _arrays(inputs)
        self._calls = recording.calls
        self._result = result.numpy()

    def __call__(self, inputs: Sequence[np.ndarray | Tensor]) -> np.ndarray:
        """Return the result for new inputs of the same shapes, in an array that the next call overwrites."""
        for rows, values in zip(self._inputs, inputs, strict=True):
            rows[...] = values
        for call in self._calls:
            call()
        return self._result


class _Recording(TorchFunctionMode):
    """Lets each torch function run, and notes the calls that write the same result into the same memory."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._rng = rng
        self._affine: Tensor | None = None  # the result of the last function, if that was `addmm`

    def __torch_function__(self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        name = func.__name__
        result = func(*args, **(kwargs or {}))
        if name in _QUERIES and not isinstance(result, Tensor):
            return result
        first = result[0] if isinstance(result, tuple | list) else result
        if name in _VIEWS and first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
            return result
        if name == "relu_" and result is self._affine:
            out, bias, _ = self.calls.pop().args
            self.calls.append(partial(_add_bias, out, bias, True))
        elif name == "randn_like":
            self.calls.append(partial(next, _noise(result.numpy(), self._rng)))
        elif form := _FORMS.get(name.strip("_")):
            try:
                self.calls += form(*map(_arrays, (result, *args)), **(kwargs or {}))
            except TypeError as error:  # an argument that the form does not take
                raise NotRecordable(name) from error
        else:
            raise NotRecordable(name)
        self._affine = result if name == "addmm" else None
        return result


def _noise(out: np.ndarray, rng: np.random.Generator) -> Iterator[None]:
    """Each `next` fills `out` with new normal noise."""
    while True:
        for noise in rng.standard_normal((-(-NOISE_BLOCK // out.size), *out.shape), out.dtype):
            out[...] = noise
            yield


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
    """A product just over `SMALL_PRODUCT`, as 16 rows by 256 × 256 are, is faster in two halves."""
    if bias.shape != (1, out.shape[1]) or not out.flags.c_contiguous:
        raise NotRecordable("addmm")
    parts = 2 if SMALL_PRODUCT < len(x) * weight.size <= 2 * SMALL_PRODUCT and len(x) > 1 else 1
    halves = zip(np.array_split(x, parts), np.array_split(out, parts), strict=True)
    return [*(partial(rows.dot, weight, result) for rows, result in halves), partial(_add_bias, out, bias, False)]


@kernel()
def _add_bias(out: np.ndarray, bias: np.ndarray, relu: bool) -> None:
    """Add a row to each of `out`, and apply any ReLU in the same pass. A NaN stays one."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            value = out[i, j] + bias[0, j]
            out[i, j] = np.float32(0) if relu and value < 0 else value


def _addcmul(out: np.ndarray, x: np.ndarray, first: np.ndarray, second: np.ndarray) -> list[Call]:
    product = np.empty_like(out)
    return _ufunc(np.multiply, product, first, second) + _ufunc(np.add, out, x, product)


def _add(out: np.ndarray, x: np.ndarray, other: Any, *, alpha: float = 1) -> list[Call]:
    return _ufunc(np.add, out, x, other) if alpha == 1 else _addcmul(out, x, other, alpha)  # type: ignore[arg-type]


def _mean(out: np.ndarray, x: np.ndarray, dim: int, keepdim: bool = False) -> list[Call]:
    """Over the columns of a matrix it is a product, as NumPy is slow to reduce short rows."""
    if (x.ndim, dim, keepdim) != (2, 1, True):
        return [partial(x.mean, dim, None, out, keepdim)]
    return [partial(x.dot, np.full((x.shape[1], 1), 1 / x.shape[1], x.dtype), out)]


def _gather(out: np.ndarray, x: np.ndarray, dim: int, index: np.ndarray) -> list[Call]:
    if (x.ndim, dim) != (2, 1):
        raise NotRecordable("gather")
    row_starts = x.shape[1] * np.arange(len(index))[:, None]
    flat = np.empty_like(index)
    return [*_ufunc(np.add, flat, row_starts, index), partial(x.take, flat, None, out)]


def _cast(out: np.ndarray, x: np.ndarray, dtype: torch.dtype | None = None) -> list[Call]:
    return [partial(out.__setitem__, ..., x)]


# By a torch function's name, without its underscores. Each takes the result's array, then the function's arguments.
_FORMS: dict[str, Callable[..., list[Call]]] = {
    **dict.fromkeys(("to", "float", "double", "long"), _cast),
    **dict.fromkeys(("clamp", "hardtanh"), _clamp),
    "addmm": _addmm,
    "matmul": lambda out, x, weight: [partial(np.matmul, x, weight, out)],
    "addcmul": _addcmul,
    "add": _add,
    "mean": _mean,
    "gather": _gather,
    "abs": partial(_ufunc, np.abs),
    "sub": partial(_ufunc, np.subtract),
    "mul": partial(_ufunc, np.multiply),
    "eq": partial(_ufunc, np.equal),
    "exp": partial(_ufunc, np.exp),
    "rsqrt": lambda out, x: _ufunc(np.sqrt, out, x) + _ufunc(np.reciprocal, out, out),
    "tanh": partial(_ufunc, np.tanh),
    "round": partial(_ufunc, np.rint),
    "relu": lambda out, x: _ufunc(np.maximum, out, x, 0),
    "argmax": lambda out, x, dim, keepdim=False: [partial(x.argmax, dim, out, keepdims=keepdim)],
    "amax": lambda out, x, dim: [partial(x.max, dim, out)],
    "cat": lambda out, parts, dim: [partial(np.concatenate, parts, dim, out)],
    "index_select": lambda out, x, dim, index: [partial(x.take, index, dim, out)],
}
