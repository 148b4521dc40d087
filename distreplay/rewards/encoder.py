"""The reward's encoder φ, which maps frames to embeddings: the built-in network, or any frozen one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.agents.networks.encoders import relu_conv
from distreplay.core.errors import InputError
from distreplay.core.imports import call_path, shape_of
from distreplay.rewards.videos import Size, resized

Encoder = Callable[[Tensor], Tensor]  # (N, 3, H, W) floats in 0..1 to (N, D)


def network(size: Size, outputs: int) -> nn.Module:
    """Convolutions that halve the image until it is at most 4 a side, their mean over it, and two dense layers.

    Without that mean, cycle consistency settles on where things are in the frame, which any straight path orders.
    """
    layers: list[nn.Module] = []
    depth = 3
    height, width = size
    while max(height, width) > 4:
        channels = min(max(2 * depth, 16), 64)
        layers += relu_conv(depth, channels, 3, stride=2, padding=1)
        depth = channels
        height = -(-height // 2)
        width = -(-width // 2)
    head = nn.Linear(depth, 128), nn.ReLU(), nn.Linear(128, outputs)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head)


def frozen_encoder(path: str, args: Mapping[str, Any]) -> Encoder:
    """Build a user's encoder by calling the function `module:name` with `args`."""
    encoder = call_path(path, "The encoder", {}, args, "reward.encoder_args")
    if not callable(encoder):
        raise InputError(f"The encoder {path} must return a function from frames to embeddings, not {encoder!r}.")
    return encoder


def as_input(frames: np.ndarray, device: str = "cpu") -> Tensor:
    return torch.from_numpy(frames).to(device).permute(0, 3, 1, 2).float().div_(255)


class Embedder:
    def __init__(self, encoder: Encoder, size: Size, frames_per_pass: int = 64, device: str = "cpu") -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError("The reward's device is cuda, but torch finds no GPU. Use cpu.")
        self._encoder = encoder.to(device).eval() if isinstance(encoder, nn.Module) else encoder
        self.size = size
        self._count = frames_per_pass
        self._device = device

    @torch.no_grad()
    def __call__(self, frames: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Resize frames of any size and return their embeddings, (N, D) float32."""
        parts = []
        for start in range(0, len(frames), self._count):
            batch = np.array([resized(frame, self.size) for frame in frames[start : start + self._count]])
            out = self._encoder(as_input(batch, self._device))
            if not isinstance(out, Tensor | np.ndarray) or out.ndim != 2 or len(out) != len(batch):
                raise InputError(
                    f"The encoder must return ({len(batch)}, D) for {len(batch)} frames, not {shape_of(out)}."
                )
            parts.append(torch.as_tensor(out).float().cpu().numpy())
        embeddings = np.concatenate(parts)
        if not np.isfinite(embeddings).all():
            raise InputError("The encoder returned NaN or inf for a frame.")
        return embeddings
