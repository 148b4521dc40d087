"""Moving batches to the learner's device and priorities back, with no wait for the device in either."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.tensors import each_tensor

DELAY = 4  # updates that the host queues on a GPU before it waits for the results of the first


class Transfer:
    """The transfer for a learner on a CPU: nothing is moved, and results are ready at once."""

    def __init__(self) -> None:
        self._results: deque[tuple[Any, dict[str, Tensor], Any]] = deque()

    def send(self, batches: Any) -> Any:
        return batches

    def fetch(self, label: Any, results: dict[str, Tensor]) -> None:
        """Start copying an update's results to the host. `fetched` yields them as arrays, with this label."""
        self._results.append((label, results, None))

    def fetched(self, everything: bool = False) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
        """Yield the results that are due, in order. A GPU's are due `DELAY` updates later, or with `everything`.

        One that is ready sooner still waits, so that the draws that follow do not depend on timing.
        """
        while self._results:
            label, results, copied = self._results[0]
            if copied is not None:
                if not everything and len(self._results) <= DELAY:
                    return
                copied.synchronize()
            self._results.popleft()
            yield label, {name: result.numpy() for name, result in results.items()}


class PinnedTransfer(Transfer):
    """Batches go through pinned memory on a stream of their own, so a copy overlaps the update before it.

    Torch keeps a pool of pinned blocks, and hands one out again only when its copy has ended.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._copies = torch.cuda.Stream(device)

    def send(self, batches: Any) -> Any:
        """Return the batches on the device. Tensors that are there already stay as they are."""
        updates = torch.cuda.current_stream(self._device)

        def upload(x: Tensor) -> Tensor:
            if not x.is_cpu:
                return x
            moved = x.pin_memory().to(self._device, non_blocking=True)
            moved.record_stream(updates)
            return moved

        with torch.cuda.stream(self._copies):
            moved = each_tensor(upload, batches)
        updates.wait_stream(self._copies)
        return moved

    def fetch(self, label: Any, results: dict[str, Tensor]) -> None:
        pinned = {
            name: torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True)
            for name, x in results.items()
        }
        self._results.append((label, pinned, torch.cuda.current_stream(self._device).record_event()))
