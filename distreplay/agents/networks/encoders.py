"""Encoders, which turn packed observations into features: the convolutional one, or a user's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distreplay.agents.networks.precision import MixedPrecision
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.errors import InputError
from distreplay.imports import call_path, shape_of


def relu_conv(inputs: int, outputs: int, kernel: int, stride: int, padding: int = 0) -> list[nn.Module]:
    """A convolution with He initialisation, and its ReLU."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding)
    # Torch's default shrinks the signal at each layer, until the biases drown a small object.
    nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
    nn.init.zeros_(conv.get_parameter("bias"))
    return [conv, nn.ReLU(inplace=True)]


class ConvEncoder(MixedPrecision):
    """Float images (B, depth, H, W) to latents (B, latent)."""

    def __init__(self, settings: EncoderSettings, depth: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.convs = nn.Sequential()
        height, width = size
        for conv in settings.convolutions(size):
            self.convs.extend(relu_conv(depth, conv.channels, conv.kernel, conv.stride))
            depth, (height, width) = conv.channels, conv.size
        ending = [nn.LayerNorm(settings.latent), nn.Tanh()] if settings.layer_norm else [nn.ReLU()]
        self.head = nn.Sequential(nn.Linear(depth * height * width, settings.latent), *ending)

    def forward(self, images: Tensor) -> Tensor:
        if self.precision == torch.float32:
            features = self.convs(images)
        else:
            with torch.autocast(images.device.type, self.precision, cache_enabled=False):
                features = self.convs(images).float()
        # Flattened channels last, the order that the feature map has in memory.
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


class Encoder(nn.Module):
    """Packed observations to features (B, width): each image's latent, then the vector as it is."""

    def __init__(self, settings: EncoderSettings, depths: dict[tuple[int, int], int], vector: int) -> None:
        super().__init__()
        self.towers = nn.ModuleList(ConvEncoder(settings.for_size(size), depth, size) for size, depth in depths.items())
        self.width = sum(settings.for_size(size).latent for size in depths) + vector

    def forward(self, packed: Sequence[Tensor]) -> Tensor:
        parts = list(packed)
        for index, tower in enumerate(self.towers):
            parts[index] = tower(parts[index])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class OwnEncoder(nn.Module):
    """A user's module in place of `Encoder`. It is built from the shapes of the packed parts, and called on them.

    It is in `train` mode only for the passes that an update differentiates, so targets, priorities and actions have
    no dropout and move no batch statistics. Submodules that it was built with in `eval` mode stay in it, and so do
    those whose parameters are all frozen.
    """

    def __init__(self, path: str, args: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.module = call_path(path, "agent.encoder.name", shapes, args)
        if not isinstance(self.module, nn.Module):
            raise InputError(f"agent.encoder.name {path} must give a torch.nn.Module, not {shape_of(self.module)}.")
        self._always_eval = [part for part in self.module.modules() if not part.training]
        for part in self.module.modules():
            if (params := list(part.parameters())) and not any(param.requires_grad for param in params):
                self._always_eval += part.modules()
        with torch.no_grad():
            out = self.module.eval()(*(torch.zeros(3, *shape) for shape in shapes.values()))
        if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 3:
            raise InputError(f"agent.encoder.name {path} must return shape (3, width) for 3 rows, not {shape_of(out)}.")
        self.width = out.shape[1]

    def forward(self, packed: Sequence[Tensor]) -> Tensor:
        self.module.train(self.training and torch.is_grad_enabled())
        for part in self._always_eval:
            part.training = False
        return self.module(*packed)
