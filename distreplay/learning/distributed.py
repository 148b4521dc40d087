"""Data-parallel learners over `torch.distributed`: NCCL between GPUs, and Gloo for all else."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from distreplay.agents.learner_group import LearnerGroup
from distreplay.core.errors import ActorLost
from distreplay.core.imports import first_line

TIMEOUT = timedelta(minutes=30)  # the driver replaces a silent learner long before
# NCCL cannot tell that a peer has died, and by default waits ten minutes for it. The learners meet over Gloo before
# each update, so a live peer is never more than one update behind.
NCCL_TIMEOUT = timedelta(minutes=2)


def start_rendezvous(ip: str) -> distributed.TCPStore:
    """Start the rendezvous store on `ip`. Given only a port, torch would listen on every address."""
    listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    return distributed.TCPStore(ip, port, None, True, TIMEOUT, False, master_listen_fd=listener.detach())


class TorchLearnerGroup(LearnerGroup):
    """A group of several learners. It makes its own process groups, and leaves torch's default one to the user."""

    def __init__(self, rendezvous: tuple[str, int], ip: str, rank: int, size: int, device: torch.device) -> None:
        self.size = size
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
        with _peers_needed():
            self._devices.allreduce(joined, distributed.ReduceOp.SUM).wait()
        parts = joined.div_(self.size).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def largest(self, tensor: Tensor) -> Tensor:
        result = tensor.reshape(-1).clone()
        with _peers_needed():
            self._devices.allreduce(result, distributed.ReduceOp.MAX).wait()
        return result.view(tensor.shape)

    def maxima(self, values: Sequence[float]) -> Sequence[float]:
        joined = torch.tensor(values, dtype=torch.float64)
        with _peers_needed():
            self._hosts.allreduce(joined, distributed.ReduceOp.MAX).wait()
        return joined.tolist()


@contextmanager
def _peers_needed() -> Iterator[None]:
    """Turn torch's error for a failed exchange into ActorLost."""
    try:
        yield
    except RuntimeError as error:
        raise ActorLost(f"It lost touch with another learner: {first_line(error)[:300]}") from None
