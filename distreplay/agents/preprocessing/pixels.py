"""Image tensors between the layout that they are stored in and the one that networks read."""

import torch
from torch import Tensor

from distreplay.agents.preprocessing.images import Image


def planes(x: Tensor, image: Image) -> Tensor:
    """A view of a batch as (B, ..., H, W), with frames before channels."""
    return x.movedim(-1, -3) if image.channels_last else x


def stored(x: Tensor, image: Image) -> Tensor:
    """The inverse of `planes`."""
    return x.movedim(-3, -1) if image.channels_last else x


def stacked(x: Tensor) -> Tensor:
    """(B, ..., H, W) as (B, k·C, H, W)."""
    return x.reshape(len(x), -1, *x.shape[-2:])


def as_float(x: Tensor) -> Tensor:
    """Bytes or floats as float32 in 0..1."""
    return x.float().div_(255) if x.dtype == torch.uint8 else x.float()
