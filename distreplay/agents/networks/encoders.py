"""Encoders, which turn packed observations into features: the convolutional ones, or a user's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distreplay.agents.networks.features import FeatureEncoder
from distreplay.agents.networks.precision import MixedPrecision
from distreplay.agents.networks.settings import BLOCKS, COORDINATES, POOLED, EncoderSettings
from distreplay.core.errors import InputError
from distreplay.core.imports import call_path, shape_of


def relu_conv(inputs: int, outputs: int, kernel: int, stride: int, padding: int = 0) -> list[nn.Module]:
    """A convolution with He initialisation, and its ReLU."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding)
    # Torch's default shrinks the signal at each layer, until the biases drown a small object.
    nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
    nn.init.zeros_(conv.get_parameter("bias"))
    return [conv, nn.ReLU(inplace=True)]


class SpectralConv(nn.Conv2d):
    """A padded 3×3 convolution whose weight is divided by its largest singular value (Miyato et al. 2018).

    Each pass that an update differentiates refines the singular vectors by one power iteration.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)
        self.left = nn.Buffer(torch.randn(channels, 1))
        self.right = nn.Buffer(torch.zeros(1, 9 * channels))
        for _ in range(15):
            self._iterate()

    def forward(self, x: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled():
            self._iterate()
        largest = (self.weight.flatten(1) * (self.left * self.right)).sum()
        return F.conv2d(x, self.weight / largest, self.bias, padding=1)

    @torch.no_grad()
    def _iterate(self) -> None:
        matrix = self.weight.flatten(1)
        self.right.copy_(F.normalize((matrix * self.left).sum(0, keepdim=True), dim=1))
        self.left.copy_(F.normalize((matrix * self.right).sum(1, keepdim=True), dim=0))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = SpectralConv(channels)
        self.second = SpectralConv(channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


class AdaptiveMaxPool(nn.AdaptiveMaxPool2d):
    """Torch's own on a CPU. On a GPU its gradient adds overlapping windows in any order, so they are cut out there."""

    output_size: tuple[int, int]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if x.is_cpu else sliced_max_pool(x, self.output_size)


def sliced_max_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Adaptive max pooling of (B, C, H, W) by slices. Along the rows first, so that a tie goes where torch's does."""
    for axis, count in ((3, size[1]), (2, size[0])):
        side = x.shape[axis]
        spans = [(i * side // count, -(-(i + 1) * side // count)) for i in range(count)]
        x = torch.cat([x.narrow(axis, start, stop - start).max(axis, True).values for start, stop in spans], axis)
    return x


class PooledConvs(nn.Module):
    """Convolutions of which every channel gives its largest value, so that what is learned at one place holds at all.

    The image gets two more planes, with each cell's row and column, by which a channel can tell where its pattern is.
    """

    def __init__(self, settings: EncoderSettings, depth: int, size: tuple[int, int]) -> None:
        super().__init__()
        planes = torch.meshgrid(*(torch.linspace(-0.5, 0.5, side) for side in size), indexing="ij")
        self.coordinates = nn.Buffer(torch.stack(planes, -1), persistent=False)
        self.layers = nn.ModuleList()
        depth = settings.input_depth(depth)
        for index, conv in enumerate(settings.convolutions(size)):
            layer = relu_conv(depth, conv.channels, conv.kernel, conv.stride, padding=int(index == 0))
            self.layers.append(nn.Sequential(*layer))
            depth = conv.channels
        # At first it ignores them, or the largest values would be in the corners, wherever the objects are.
        self.get_parameter("layers.0.0.weight").data[:, -COORDINATES:] = 0

    def forward(self, x: Tensor) -> Tensor:
        """Images (B, depth, H, W) to a map of one cell, (B, channels of all layers, 1, 1)."""
        coordinates = self.coordinates.expand(x.shape[0], -1, -1, -1)
        x = torch.cat([x.permute(0, 2, 3, 1), coordinates], 3).permute(0, 3, 1, 2)
        largest = []
        for layer in self.layers:
            x = layer(x)
            largest.append(F.max_pool2d(x, x.shape[2:]))
        return torch.cat(largest, 1)


def plain_layers(settings: EncoderSettings, depth: int, size: tuple[int, int]) -> list[nn.Module]:
    layers = []
    for conv in settings.convolutions(size):
        layers += relu_conv(depth, conv.channels, conv.kernel, conv.stride)
        depth = conv.channels
    return layers


def residual_layers(settings: EncoderSettings, depth: int, size: tuple[int, int]) -> list[nn.Module]:
    """IMPALA's stages (Espeholt et al. 2018), ending in a pooling to a fixed size as in Beyond The Rainbow."""
    layers: list[nn.Module] = []
    for channels in settings.channels:
        layers += [nn.Conv2d(depth, channels, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [ResidualBlock(channels) for _ in range(BLOCKS)]
        depth = channels
    height, width = settings.convolutions(size)[-1].size if layers else size
    return [*layers, nn.ReLU(), AdaptiveMaxPool((min(height, POOLED), min(width, POOLED)))]


def pooled_layers(settings: EncoderSettings, depth: int, size: tuple[int, int]) -> list[nn.Module]:
    return [PooledConvs(settings, depth, size)]


LAYERS = {"plain": plain_layers, "residual": residual_layers, "pooled": pooled_layers}


def latent_layers(settings: EncoderSettings, features: int) -> nn.Sequential:
    """The trained layers from so many features to the latent. There are none where the settings have no latent."""
    if not settings.latent:
        return nn.Sequential()
    ending = [nn.LayerNorm(settings.latent), nn.Tanh()] if settings.layer_norm else [nn.ReLU()]
    return nn.Sequential(nn.Linear(features, settings.latent), *ending)


class ConvEncoder(MixedPrecision):
    """Float images (B, depth, H, W) to latents (B, width)."""

    def __init__(self, settings: EncoderSettings, depth: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.convs = nn.Sequential(*LAYERS[settings.kind](settings, depth, size))
        flat = settings.flat_width(depth, size)
        self.head = latent_layers(settings, flat)
        self.width = settings.latent or flat

    def forward(self, images: Tensor) -> Tensor:
        if self.precision == torch.float32:
            features = self.convs(images)
        else:
            with torch.autocast(images.device.type, self.precision, cache_enabled=False):
                features = self.convs(images).float()
        # Flattened channels last, the order that the feature map has in memory.
        return self.head(features.permute(0, 2, 3, 1).flatten(1))


class Encoder(FeatureEncoder):
    """Packed observations to features (B, width): each image's latent, then the vector as it is."""

    def __init__(self, towers: Sequence[nn.Module], width: int) -> None:
        super().__init__()
        self.towers = nn.ModuleList(towers)
        self.width = width

    def encode(self, packed: Sequence[Tensor]) -> Tensor:
        parts = list(packed)
        for index, tower in enumerate(self.towers):
            parts[index] = tower(parts[index])
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class OwnEncoder(FeatureEncoder):
    """A user's module in place of `Encoder`. It is built from the shapes of the packed parts, and called on them.

    It is in `train` mode only for the passes that an update differentiates, so targets, priorities and actions have
    no dropout and move no batch statistics. Submodules that it was built with in `eval` mode stay in it, and so do
    those whose parameters are all frozen.
    """

    def __init__(
        self, path: str, args: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], key: str = "agent.encoder"
    ) -> None:
        super().__init__()
        self.module = call_path(path, f"{key}.name", shapes, args)
        if not isinstance(self.module, nn.Module):
            raise InputError(f"{key}.name {path} must give a torch.nn.Module, not {shape_of(self.module)}.")
        self._always_eval = [part for part in self.module.modules() if not part.training]
        for part in self.module.modules():
            if (params := list(part.parameters())) and not any(param.requires_grad for param in params):
                self._always_eval += part.modules()
        with torch.no_grad():
            out = self.module.eval()(*(torch.zeros(3, *shape) for shape in shapes.values()))
        if not isinstance(out, Tensor) or out.ndim != 2 or len(out) != 3:
            raise InputError(f"{key}.name {path} must return shape (3, width) for 3 rows, not {shape_of(out)}.")
        self.width = out.shape[1]

    def shared_with_copies(self) -> list[nn.Parameter]:
        """The frozen parameters, of which a target network holds no copy."""
        return [param for param in self.module.parameters() if not param.requires_grad]

    def encode(self, packed: Sequence[Tensor]) -> Tensor:
        self.module.train(self.training and torch.is_grad_enabled())
        for part in self._always_eval:
            part.training = False
        return self.module(*packed)


class OwnCamera(nn.Module):
    """A user's module from one camera's float images (B, depth, H, W) to features (B, width)."""

    def __init__(self, settings: EncoderSettings, shape: tuple[int, ...], key: str) -> None:
        super().__init__()
        assert settings.name
        self.own = OwnEncoder(settings.name, settings.args, {"image_shape": shape}, key)
        self.width = self.own.width

    def forward(self, images: Tensor) -> Tensor:
        return self.own([images])
