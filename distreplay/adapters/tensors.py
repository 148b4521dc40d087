"""Batches as torch tensors, for a training loop of your own."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import torch

from distreplay.replay.batch import Batch, Sequences

B = TypeVar("B", Batch, Sequences)


def to_torch(batch: B, device: torch.device | str = "cpu") -> B:
    """Return the batch with each array as a tensor on `device`, in the same dtype. On a CPU nothing is copied.

    `update_priorities` takes tensors too, on any device and with or without gradients.
    """
    device = torch.device(device)

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            tensor = torch.from_numpy(value)
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
        if isinstance(value, dict):
            return {name: convert(part) for name, part in value.items()}
        return tuple(map(convert, value)) if isinstance(value, tuple) else value

    return replace(batch, **{field.name: convert(getattr(batch, field.name)) for field in fields(batch)})
