"""Batches as torch tensors, for a training loop of your own."""

from typing import TypeVar

import numpy as np
import torch

from distreplay.agents.tensors import each_tensor
from distreplay.replay.batch import Batch, Sequences

B = TypeVar("B", Batch, Sequences)


def to_torch(batch: B, device: torch.device | str = "cpu") -> B:
    """Return the batch with each array as a tensor on `device`, in the same dtype. On a CPU nothing is copied.

    `update_priorities` takes tensors too, on any device and with or without gradients.
    """
    device = torch.device(device)

    def convert(array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

    return each_tensor(convert, batch, np.ndarray)
