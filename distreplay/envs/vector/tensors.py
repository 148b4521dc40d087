"""The tensors that a vector env returns. They stay on their device, and the host gets copies to check and record."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.core.values import from_torch
from distreplay.envs.vector.base import convert_leaves, rows_of

Tensor = Any  # torch's, which only an env that returns them has to import


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def to_host(values: Sequence[Any]) -> list[Any]:
    """Turn the tensors among some values into arrays. All copies from a GPU are queued, and then waited for at once."""
    import torch

    gpus = {value.device for value in values if is_tensor(value) and value.is_cuda}
    copies = [value.detach().to("cpu", non_blocking=value.is_cuda) if is_tensor(value) else value for value in values]
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return [from_torch(copy) for copy in copies]


class ObservedTensors:
    """Makes checked arrays of `count` envs' observations, and remembers for each the tensor with the same values.

    That tensor is a clone, as an env may write to its own again. An array has none if its check converted it.
    """

    def __init__(self, space: Space, count: int) -> None:
        self._space = space
        self._count = count
        self._pairs: list[tuple[np.ndarray, Tensor]] = []  # of the newest observations
        self._last: list[tuple[np.ndarray, Callable[[], Tensor]]] = []  # of last ones, which few ask for

    def copy(self, obs: Any, others: Sequence[Any] = ()) -> tuple[Leaves, list[Any]]:
        """Return an observation's leaves, and some `others` that come to the host with them."""
        flat = self._space.flatten(obs)
        clones = _clones(flat)
        copies = to_host([*clones.values(), *others])
        arrays = dict(zip(clones, copies, strict=False))
        leaves = convert_leaves(self._space, flat | arrays, self._count)
        self._pairs = [
            (arrays[path], clone) for path, clone in clones.items() if leaves[path] is arrays[path] and _is_plain(clone)
        ]
        return {path: rows if path in clones else rows.copy() for path, rows in leaves.items()}, copies[len(clones) :]

    def copy_rows(self, obs: Any, before: Leaves, envs: np.ndarray) -> Leaves | None:
        """`copy` for an observation that equals `before` but for some `envs`. Only their rows come to the host.

        Returns None if that cannot be confirmed on the device.
        """
        import torch

        clones = _clones(self._space.flatten(obs))
        earlier: list[Tensor] = [self._tensor_of(rows) for rows in before.values()]
        if len(clones) < len(before) or not all(map(_are_alike, clones.values(), earlier)):
            return None
        index = torch.as_tensor(envs, device=earlier[0].device)
        fresh = [clone.index_select(0, index.to(clone.device)) for clone in clones.values()]
        agree = [
            (old.index_copy(0, index.to(old.device), rows) == clone).all()
            for old, rows, clone in zip(earlier, fresh, clones.values(), strict=True)
        ]
        copies = to_host([*fresh, *agree])
        with rows_of(envs):
            checked = convert_leaves(self._space, dict(zip(clones, copies, strict=False)), len(envs))
        if not all(copies[len(fresh) :]):
            return None
        leaves = {path: rows.copy() for path, rows in before.items()}
        for path, rows in checked.items():
            leaves[path][envs] = rows
        self._pairs = [(leaves[path], clone) for path, clone in clones.items()]
        return leaves

    def pair_last(self, last: Leaves, newest: Leaves, finals: Leaves, ended: np.ndarray) -> None:
        """Note that `last` is `newest` with `finals` in the rows of the envs that `ended`."""
        self._last = []
        for path, rows in finals.items():
            if (tensor := self._tensor_of(newest[path])) is not None:
                self._last.append((last[path], partial(_with_rows, tensor, ended.nonzero()[0], rows)))

    def on(self, device: Any, obs: Leaves) -> dict[str, Tensor]:
        """The tensors on a device of those leaves that have one."""
        tensors = {path: self._tensor_of(rows) for path, rows in obs.items()}
        return {path: tensor for path, tensor in tensors.items() if tensor is not None and tensor.device == device}

    def _tensor_of(self, rows: np.ndarray) -> Tensor | None:
        for array, tensor in self._pairs:
            if array is rows:
                return tensor
        return next((make() for array, make in self._last if array is rows), None)


def _with_rows(tensor: Tensor, envs: np.ndarray, rows: np.ndarray) -> Tensor:
    import torch

    return tensor.index_copy(0, torch.tensor(envs, device=tensor.device), torch.tensor(rows, device=tensor.device))


def _clones(flat: Mapping[str, Any]) -> dict[str, Tensor]:
    return {path: leaf.detach().contiguous().clone() for path, leaf in flat.items() if is_tensor(leaf)}


def _is_plain(tensor: Tensor) -> bool:
    """Whether NumPy has its dtype, and torch can index it."""
    return not any(name in str(tensor.dtype) for name in ("bfloat16", "uint16", "uint32", "uint64"))


def _are_alike(one: Any, other: Any) -> bool:
    if not (is_tensor(one) and is_tensor(other)):
        return False
    return bool((one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device))
