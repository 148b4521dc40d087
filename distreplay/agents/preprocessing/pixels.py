"""Image tensors between the layout that they are stored in and the one that networks read."""

import math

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
    return x.reshape(x.shape[0], -1, *x.shape[-2:])


def rescaled(x: Tensor, image: Image) -> Tensor:
    """Apply the image's `scaling`, if it has one. The result is bytes in 0..255 or floats in 0..1."""
    if (scaling := image.scaling) is None:
        return x
    x = x.float() - scaling.low
    span = scaling.high - scaling.low
    # The sign is kept, as envs often use a code below their bounds, such as -1 for unseen.
    return x.abs().log1p_().copysign_(x).div_(math.log1p(span)) if scaling.logarithmic else x.div_(span)


def as_float(x: Tensor) -> Tensor:
    """Bytes or floats as float32 in 0..1."""
    return x.float().div_(255) if x.dtype == torch.uint8 else x.float()
