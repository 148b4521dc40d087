"""The learner's device, as a shard in its process uses it."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from distreplay.core.errors import RunError
from distreplay.core.machine import format_bytes
from distreplay.replay.storage.layout import Field
from distreplay.replay.storage.streaming import stream_rows

STREAMED_BYTES = 2**23  # of a gather on the host, from which on its result would only empty the caches


class TorchDevice:
    """A `Device` for a shard's mirror. Its work is queued on the current stream, as an update's is."""

    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)
        self.is_host = self._device.type == "cpu"

    def table(self, rows: int, width: int, dtype: np.dtype) -> Tensor:
        if self.is_host:  # NumPy asks for huge pages, in which random rows are found faster
            return torch.from_numpy(np.empty((rows, width), dtype))
        try:
            return torch.empty((rows, width), dtype=_torch_dtype(dtype), device=self._device)
        except torch.OutOfMemoryError:
            raise RunError(
                f"{self._device} has no room for {format_bytes(rows * width * dtype.itemsize)} of the replay's "
                "observations. Lower replay.capacity, or set replay.on_learner=false."
            ) from None

    def write(self, table: Tensor, start: int, values: np.ndarray) -> None:
        table[start : start + len(values)].copy_(self._staged(values), non_blocking=True)

    def copy(self, table: Tensor, start: int, values: Tensor) -> None:
        table.view(torch.uint8)[start : start + len(values)].copy_(values)

    def upload(self, values: np.ndarray) -> Tensor:
        return self._staged(values).to(self._device, non_blocking=True)

    def take(self, table: Tensor, indices: Sequence[np.ndarray], field: Field, padded: bool) -> list[Tensor]:
        flat = tuple(index.ravel().clip(0) if padded else index.ravel() for index in indices)
        if self.is_host and len(flat) * len(flat[0]) * field.size >= STREAMED_BYTES:
            gathered = _streamed(table.numpy(), flat)
        else:
            gathered = [table.index_select(0, self.upload(index)) for index in flat]
        dtype = _torch_dtype(field.dtype)
        values = []
        for rows, index in zip(gathered, indices, strict=True):
            if padded and len(padding := np.flatnonzero(index < 0)):
                rows.index_fill_(0, self.upload(padding), 0)
            values.append(rows.view(dtype).view(index.shape + field.shape))
        return values

    def join(self, parts: Sequence[Tensor], order: np.ndarray | None) -> Tensor:
        # As bytes, since torch cannot index every dtype, such as uint16.
        rows = torch.cat([part.view(len(part), -1).view(torch.uint8) for part in parts])
        if order is not None:
            rows = rows.index_select(0, self.upload(order))
        return rows.view(parts[0].dtype).view(-1, *parts[0].shape[1:])

    def _staged(self, values: np.ndarray) -> Tensor:
        """Return values in memory from which the device copies them in its own time, though they may change."""
        tensor = torch.from_numpy(values)
        if self.is_host:
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def _streamed(table: np.ndarray, indices: tuple[np.ndarray, ...]) -> list[Tensor]:
    outs = tuple(np.empty((len(index), table.shape[1]), table.dtype) for index in indices)
    stream_rows(table, indices, outs)
    return [torch.from_numpy(out) for out in outs]


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
