"""Keeping a simulator's observations on its device until they go into the tables of a shard there."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distreplay.core.recorder import Recorder
from distreplay.learning.shard_device import TorchDevice
from distreplay.replay.storage.layout import Field


class DeviceRows:
    """Has the rings of a `Recorder` once more, as bytes on a device, for the observations that are tensors there.

    `newest` gives every env's newest observation, as `CheckedVectorEnv.as_given` does. `fields` are those that the
    shard has on that device.
    """

    def __init__(self, fields: list[Field], newest: Callable[[], Mapping[str, Any]], device: torch.device) -> None:
        self._fields = {field.name.removeprefix("obs/"): field for field in fields if _is_stored_as_given(field)}
        self._newest = newest
        self._device = device
        self._upload = TorchDevice(device).upload
        self._rings: dict[str, Tensor] | None = None  # by path

    def write(self, recorder: Recorder, envs: np.ndarray) -> None:
        """Keep the observations of some envs, which the recorder has just been given."""
        if self._rings is None:
            self._rings = {path: self._ring(path, recorder.size) for path in self._paths_of_tensors()}
        if not self._rings:
            return
        obs = self._newest()
        rows, slots = self._upload(np.stack([envs, recorder.newest_slots(envs)]))
        for path, ring in self._rings.items():
            if len(ring) < recorder.size:
                ring = self._rings[path] = ring.repeat(recorder.size // len(ring), 1)
            values = torch.as_tensor(obs[path], device=self._device)
            ring.index_copy_(0, slots, values.reshape(len(values), -1).view(torch.uint8).index_select(0, rows))

    def take(self, slots: np.ndarray) -> dict[str, Tensor]:
        """Return the rows at some of the recorder's slots, by the name of their field."""
        if not self._rings:
            return {}
        index = self._upload(slots)
        return {self._fields[path].name: ring.index_select(0, index) for path, ring in self._rings.items()}

    def _paths_of_tensors(self) -> list[str]:
        obs = self._newest()
        return [path for path in self._fields if isinstance(obs[path], Tensor)]

    def _ring(self, path: str, rows: int) -> Tensor:
        return torch.empty((rows, self._fields[path].inline.size), dtype=torch.uint8, device=self._device)


def _is_stored_as_given(field: Field) -> bool:
    inline = field.inline
    return not field.stack and inline.leaf is not None and inline.dtype == inline.leaf.dtype
