"""Several learners in step, over `torch.distributed`: NCCL between GPUs, and Gloo for all else."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from distreplay.agents.team import LearnerGroup
from distreplay.errors import ActorLost

TIMEOUT = timedelta(minutes=30)  # the driver replaces a silent team long before


def open_meeting(ip: str) -> distributed.TCPStore:
    """Where the others find the first learner. Given only a port, torch would listen on every address."""
    listener = socket.create_server((ip, 0), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    port = listener.getsockname()[1]
    return distributed.TCPStore(ip, port, None, True, TIMEOUT, False, master_listen_fd=listener.detach())


class Group(LearnerGroup):
    """It has process groups of its own, so that it leaves torch's default one to the user."""

    def __init__(self, meeting: tuple[str, int], ip: str, rank: int, size: int, device: torch.device) -> None:
        self.size = size
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._devices = TIMEOUT, [gloo.create_device(hostname=ip)]
        try:
            store = distributed.TCPStore(*meeting, None, False, TIMEOUT)
            self._hosts = self._devices = gloo(distributed.PrefixStore("hosts", store), rank, size, options)
        except RuntimeError as error:
            raise _lost(error) from None
        if device.type == "cuda":
            nccl = distributed.ProcessGroupNCCL
            self._devices = nccl(distributed.PrefixStore("devices", store), rank, size, nccl.Options())

    def means(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        _reduce(self._devices, joined, distributed.ReduceOp.SUM)
        parts = joined.div_(self.size).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def largest(self, values: Sequence[float]) -> Sequence[float]:
        joined = torch.tensor(values, dtype=torch.float64)
        _reduce(self._hosts, joined, distributed.ReduceOp.MAX)
        return joined.tolist()


def _reduce(group: Any, tensor: Tensor, op: Any) -> None:
    try:
        group.allreduce(tensor, op).wait()
    except RuntimeError as error:
        raise _lost(error) from None


def _lost(error: RuntimeError) -> ActorLost:
    return ActorLost(f"It lost touch with another learner: {str(error).splitlines()[0][:300]}")
