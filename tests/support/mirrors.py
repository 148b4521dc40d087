"""Buffers whose shards are mirrored on a torch device, as one beside a learner is."""

from dataclasses import replace

import torch

from distreplay import ReplayBuffer
from distreplay.core.rpc import LocalHandle
from distreplay.learning.shard_device import TorchDevice
from distreplay.replay.storage.shard import Shard


class SeparateMemory:
    """The CPU, with tables that share nothing with the rows, as a GPU's do. They start as rubbish."""

    is_host = False

    def __init__(self, device):
        self._device = TorchDevice(device)

    def table(self, rows, width, dtype):
        return self._device.table(rows, width, dtype).fill_(77)

    def __getattr__(self, name):
        return getattr(self._device, name)


class Mirrored(ReplayBuffer):
    """Its draws are gathered on the device, and then turned into arrays to be compared."""

    device_kind = TorchDevice
    device = "cpu"
    every = 1  # of the shards has a mirror
    from_device = 0  # leaves that came as tensors

    def _start(self, plan, shards):
        devices = [None if shard.index % self.every else self.device_kind(self.device) for shard in shards]
        return [LocalHandle(Shard(shard, device)) for shard, device in zip(shards, devices, strict=True)]

    def draw(self, request, size, beta):
        batch = super().draw(request._replace(on_device=True), size, beta)
        names = [name for name in ("obs", "next_obs", "final_obs") if getattr(batch, name, None) is not None]
        return replace(batch, **{name: self._as_arrays(getattr(batch, name)) for name in names})

    def _as_arrays(self, obs):
        if isinstance(obs, dict):
            return {key: self._as_arrays(part) for key, part in obs.items()}
        if not isinstance(obs, torch.Tensor):
            return obs
        assert obs.device.type == self.device and obs.is_contiguous()
        type(self).from_device += 1
        return obs.cpu().numpy()


class MirroredApart(Mirrored):
    device_kind = SeparateMemory


class HalfMirrored(MirroredApart):
    every = 2


class MirroredOnGpu(Mirrored):
    """For use within `fake_cuda`."""

    device = "cuda"
