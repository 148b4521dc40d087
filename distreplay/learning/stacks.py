"""Building a batch's images on the learner's device, from frames that came compressed."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from distreplay.learning.shard_device import TorchDevice
from distreplay.learning.transfer import Transfer
from distreplay.replay.frames.decoding import decode
from distreplay.replay.frames.refs import distinct, flat
from distreplay.replay.storage.layout import Field


class StackBuilder:
    """An `ImageMaker` that decodes each distinct frame once, sends it to the device once, and gathers it there.

    With stacks of 4 and n = 1, a transition's `obs` and `next_obs` show eight frames, and five are sent.
    """

    def __init__(self, transfer: Transfer, device: torch.device) -> None:
        self._transfer = transfer
        self._device = TorchDevice(device)
        self._pins = device.type == "cuda"

    def __call__(self, refs: Mapping[str, np.ndarray], frames: np.ndarray, field: Field) -> dict[str, Tensor]:
        needed, index = distinct(flat(refs.values()))
        pixels = torch.empty((len(needed), field.size), dtype=torch.uint8, pin_memory=self._pins)
        decode(needed, frames, field.size, threads=True, out=pixels.numpy())

        table = self._transfer.send(pixels)
        if field.size % 4 == 0:  # a GPU gathers words faster than bytes
            table = table.view(torch.int32)

        shape = next(iter(refs.values())).shape  # of every column
        images = self._device.take(table, list(index.reshape(len(refs), *shape)), field, padded=False)
        return dict(zip(refs, images, strict=True))
