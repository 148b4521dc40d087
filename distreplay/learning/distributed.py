"""Data-parallel learners over `torch.distributed`: NCCL between GPUs, and Gloo for all else."""

import itertools
import socket
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from distreplay.agents.learner_group import LearnerGroup
from distreplay.agents.tracing import tracing
from distreplay.core.errors import ActorLost
from distreplay.core.imports import first_line

TIMEOUT = timedelta(minutes=30)  # the driver replaces a silent learner long before
# NCCL cannot tell that a peer has died, and by default waits ten minutes for it. The learners meet over Gloo before
# each update, so a live peer is never more than one update behind. Within a CUDA graph there is no timeout, and the
# driver replaces the learners.
NCCL_TIMEOUT = timedelta(minutes=2)


def start_rendezvous(ip: str) -> distributed.TCPStore:
    """Start the rendezvous store on `ip`. Given only a port, torch would listen on every address."""
    listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    return distributed.TCPStore(ip, port, None, True, TIMEOUT, False, master_listen_fd=listener.detach())


class TorchLearnerGroup(LearnerGroup):
    """A group of several learners. It makes its own process groups, and leaves torch's default one to the user.

    In a trace, each exchange is an operator that takes the group's token and returns it anew. So a compiled update
    can neither drop exchanges nor reorder them.
    """

    def __init__(self, rendezvous: tuple[str, int], ip: str, rank: int, size: int, device: torch.device) -> None:
        self.size = size
        self.failure: ActorLost | None = None  # of an exchange, which a compiled update cannot pass on itself
        self._recorded: list[Tensor] | None = None
        self._replayed: Iterator[Tensor] | None = None
        self._token = torch.tensor(next(_NUMBERS))
        _GROUPS[int(self._token)] = self
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = TIMEOUT
        options._devices = [gloo.create_device(hostname=ip)]
        with _peers_needed():
            store = distributed.TCPStore(*rendezvous, None, False, TIMEOUT)
            self._hosts = self._devices = gloo(distributed.PrefixStore("hosts", store), rank, size, options)
        if device.type == "cuda":
            nccl: Any = distributed.ProcessGroupNCCL
            options = nccl.Options()
            options._timeout = NCCL_TIMEOUT
            self._devices = nccl(distributed.PrefixStore("devices", store), rank, size, options)

    def means(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        parts = self._reduced(joined, largest=False).div_(self.size).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def largest(self, tensor: Tensor) -> Tensor:
        return self._reduced(tensor.reshape(-1).clone(), largest=True).view(tensor.shape)

    def maxima(self, values: Sequence[float]) -> Sequence[float]:
        joined = torch.tensor(values, dtype=torch.float64)
        if self._replayed is None:
            with _peers_needed():
                self._hosts.allreduce(joined, distributed.ReduceOp.MAX).wait()
        return [float(value) for value in joined] if tracing() else joined.tolist()  # a trace does not see `tolist`

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yield a list, which gets what the other learners bring to each exchange of tensors."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    @contextmanager
    def alone(self, recorded: Sequence[Tensor] = ()) -> Iterator[None]:
        """Exchange nothing with the other learners. A recording stands in for them, as far as it goes."""
        outer = self._replayed
        self._replayed = iter(recorded)
        try:
            yield
        finally:
            self._replayed = outer

    def reduce(self, values: Tensor, largest: bool) -> Tensor:
        """Return the sum or the maximum of `values` over the learners. It may overwrite them."""
        if self._replayed is not None:
            others = next(self._replayed, values)
            return values.maximum(others) if largest else values + others
        own = None if self._recorded is None else values.clone()
        with _peers_needed():
            self._devices.allreduce(values, distributed.ReduceOp.MAX if largest else distributed.ReduceOp.SUM).wait()
        if self._recorded is not None and own is not None:
            self._recorded.append(values.clone() if largest else values - own)
        return values

    def _reduced(self, values: Tensor, largest: bool) -> Tensor:
        if not (values.is_cpu and tracing()):
            return self.reduce(values, largest)
        reduced, token = torch.ops.distreplay.exchange(values, self._token, largest)
        self._token.copy_(token)
        return reduced


def _exchange(values: Tensor, token: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    group = _GROUPS[int(token)]
    try:
        return group.reduce(values.clone(), largest), token.clone()
    except ActorLost as error:
        group.failure = error
        raise


_NUMBERS = itertools.count()
_GROUPS: weakref.WeakValueDictionary[int, TorchLearnerGroup] = weakref.WeakValueDictionary()  # by their tokens
_library = torch.library.Library("distreplay", "FRAGMENT")
_library.define("exchange(Tensor values, Tensor token, bool largest) -> (Tensor, Tensor)")
_library.impl("exchange", _exchange, "CPU")
_library.impl("exchange", lambda values, token, _: (values.new_empty(values.shape), token.new_empty(())), "Meta")


@contextmanager
def _peers_needed() -> Iterator[None]:
    """Turn torch's error for a failed exchange into ActorLost."""
    try:
        yield
    except RuntimeError as error:
        raise ActorLost(f"It lost touch with another learner: {first_line(error)[:300]}") from None
