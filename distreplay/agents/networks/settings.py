"""The settings of the image encoder, and the shapes and size limits of networks. Loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

from distreplay.checks import whole
from distreplay.errors import InputError

MAX_WIDTH, MAX_LAYERS, MAX_SIDE, MAX_COPIES = 2**24, 1024, 2**14, 4096
MAX_PARAMETERS = 10**10
SMALL_MAP = 16  # fitted convolutions halve a feature map until neither side is longer
GRID_CHANNELS, GRID_LATENT = (16,), 128  # MinAtar's own network


class Conv(NamedTuple):
    """One convolution, and the height and width of its output."""

    channels: int
    kernel: int
    stride: int
    size: tuple[int, int]


@dataclass(frozen=True)
class MLPShape:
    """`copies` perceptrons with these layer widths, from the input to the output."""

    widths: tuple[int, ...]
    copies: int = 1
    layer_norm: bool = False  # after the last layer

    @property
    def parameters(self) -> int:
        linear = sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths))
        return self.copies * (linear + 2 * self.widths[-1] * self.layer_norm)


def check_widths(name: str, widths: Sequence[int]) -> None:
    """Raise InputError unless `widths` is a list of layer widths within the limits."""
    if len(widths) > MAX_LAYERS:
        raise InputError(f"{name} must have at most {MAX_LAYERS:,} layers, not {len(widths):,}.")
    whole(name, *widths, most=MAX_WIDTH)
    if (count := MLPShape(tuple(map(int, widths))).parameters if widths else 0) > MAX_PARAMETERS:
        raise InputError(
            f"{name} makes a network of {count:,} parameters, and the limit is {MAX_PARAMETERS:,}. Use narrower layers."
        )


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """The convolutional encoder of images. The defaults are DrQ's."""

    name: str | None = None  # module:Class of your own encoder of the whole observation, in place of this one
    args: dict[str, Any] = field(default_factory=dict)  # its keyword arguments
    channels: tuple[int, ...] = (32, 32, 32, 32)  # of each convolution; at most 1,024 values of up to 2^24
    # The side of each one's kernel, up to 16,384. Default kernels and strides that do not fit become 3 × 3.
    kernels: tuple[int, ...] = (3, 3, 3, 3)
    strides: tuple[int, ...] = (2, 1, 1, 1)  # each one's stride, up to 16,384; there is no padding
    latent: int = 50  # the width of the linear layer after them, up to 2^24
    layer_norm: bool = True  # end with LayerNorm and tanh; False: with ReLU

    def __post_init__(self) -> None:
        check_widths("channels", self.channels)
        for name in ("kernels", "strides"):
            values = getattr(self, name)
            whole(name, *values, most=MAX_SIDE)
            if len(values) != len(self.channels) and not self._has_default_geometry:
                raise InputError(
                    f"{name} must have one value for each of the {len(self.channels)} in channels, not {list(values)}."
                )
        whole("latent", self.latent, most=MAX_WIDTH)
        if self.args and self.name is None:
            raise InputError("args are for an encoder of your own. Give its name.")

    def for_size(self, size: tuple[int, int]) -> Self:
        """These settings for one size of image. A grid too small for the default kernels gets smaller defaults."""
        if not self._has_default_geometry or min(size) >= self._reach or max(size) > SMALL_MAP:
            return self
        channels = GRID_CHANNELS if tuple(self.channels) == type(self).channels else self.channels
        latent = min(self.latent, GRID_LATENT) if self.latent == type(self).latent else self.latent
        return replace(self, channels=channels, latent=latent)

    def convolutions(self, size: tuple[int, int]) -> list[Conv]:
        """The layers for an image of this size, which must be at least `least_side` each way.

        Where the default kernels and strides suit neither the image nor the number of channels, each layer gets a
        3×3 kernel, or a smaller one on a smaller map, and a stride of 2 while the map is large.
        """
        fitted = self._has_default_geometry and (min(size) < self._reach or len(self.channels) != len(self.kernels))
        layers = []
        for index, channels in enumerate(self.channels):
            if fitted:
                kernel, stride = min(3, *size), 1 + (max(size) > SMALL_MAP)
            else:
                kernel, stride = self.kernels[index], self.strides[index]
            size = (size[0] - kernel) // stride + 1, (size[1] - kernel) // stride + 1
            layers.append(Conv(channels, kernel, stride, size))
        return layers

    @property
    def least_side(self) -> int:
        """The shortest side of an image that the encoder can take."""
        return 1 if self.name or self._has_default_geometry else self._reach

    @property
    def _reach(self) -> int:
        """The side of the patch that `kernels` and `strides` reduce to one pixel."""
        side = 1
        for kernel, stride in zip(self.kernels[::-1], self.strides[::-1], strict=True):
            side = (side - 1) * stride + kernel
        return side

    @property
    def _has_default_geometry(self) -> bool:
        return (tuple(self.kernels), tuple(self.strides)) == (type(self).kernels, type(self).strides)


@dataclass(frozen=True, kw_only=True)
class NatureEncoderSettings(EncoderSettings):
    """The same settings, with the defaults of the Nature DQN paper."""

    channels: tuple[int, ...] = (32, 64, 64)
    kernels: tuple[int, ...] = (8, 4, 3)
    strides: tuple[int, ...] = (4, 2, 1)
    latent: int = 512
    layer_norm: bool = False
