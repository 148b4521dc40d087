"""Building a batch's images on the learner's device, from frames that came compressed."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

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
        self._pins = device.type == "cuda"

    def __call__(self, refs: Mapping[str, np.ndarray], frames: np.ndarray, field: Field) -> dict[str, Tensor]:
        needed, index = distinct(flat(refs.values()))
        pixels = torch.empty((len(needed), field.size), dtype=torch.uint8, pin_memory=self._pins)
        decode(needed, frames, field.size, threads=True, out=pixels.numpy())

        table, rows = self._transfer.send((pixels, torch.from_numpy(index)))
        if field.size % 4 == 0:  # a GPU gathers words faster than bytes
            table = table.view(torch.int32)

        dtype = getattr(torch, field.dtype.name)
        by_column = rows.split([column.size for column in refs.values()])
        return {
            name: table.index_select(0, mine).view(dtype).view(column.shape + field.shape)
            for (name, column), mine in zip(refs.items(), by_column, strict=True)
        }
