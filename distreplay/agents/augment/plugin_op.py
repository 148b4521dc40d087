"""A user's own augmentation."""

from __future__ import annotations

import torch
from torch import Tensor

from distreplay.agents.augment.ops import Op
from distreplay.agents.augment.spec import AugmentSettings
from distreplay.agents.preprocessing.pixels import as_float, stacked
from distreplay.errors import InputError
from distreplay.imports import call_path, shape_of


class PluginOp(Op):
    """Runs a user's function. Its draw is a seed for torch, so tensors that share one get the same random numbers."""

    def __init__(self, entry: AugmentSettings, on_images: bool) -> None:
        self._what, self._on_images = f"agent.augment {entry.name}", on_images
        self._function = call_path(entry.name, "agent.augment", {}, entry.args)
        if not callable(self._function):
            raise InputError(f"{self._what} must return a function of a batch, not {shape_of(self._function)}.")

    def draw(self, x: Tensor) -> int:
        return int(torch.randint(2**62, ()))

    def apply(self, x: Tensor, draw: int) -> Tensor:
        given = (as_float(stacked(x)) if self._on_images else x).clone()
        with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
            torch.default_generator.manual_seed(draw)
            if x.is_cuda:
                torch.cuda.manual_seed(draw)
            result = self._function(given)
        if not isinstance(result, Tensor) or result.shape != given.shape:
            raise InputError(
                f"{self._what} must return a tensor of shape {tuple(given.shape)}, not {shape_of(result)}."
            )
        return result.reshape(x.shape)
