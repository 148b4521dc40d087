"""The settings of the image encoder. Loads no torch."""

from dataclasses import dataclass, field
from typing import Any

from distreplay.checks import whole
from distreplay.errors import InputError


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """The convolutional encoder of images. The defaults are DrQ's."""

    name: str | None = None  # module:Class of your own encoder of the whole observation, in place of this one
    args: dict[str, Any] = field(default_factory=dict)  # its keyword arguments
    channels: tuple[int, ...] = (32, 32, 32, 32)  # of each convolution
    kernels: tuple[int, ...] = (3, 3, 3, 3)  # the side of each one's kernel
    strides: tuple[int, ...] = (2, 1, 1, 1)  # each one's stride; there is no padding
    latent: int = 50  # the width of the linear layer after them
    layer_norm: bool = True  # end with LayerNorm and tanh; False: with ReLU

    def __post_init__(self) -> None:
        for name in ("channels", "kernels", "strides"):
            values = getattr(self, name)
            whole(name, *values)
            if len(values) != len(self.channels):
                raise InputError(
                    f"{name} must have one value for each of the {len(self.channels)} in channels, not {list(values)}."
                )
        whole("latent", self.latent)
        if self.args and self.name is None:
            raise InputError("args are for an encoder of your own. Give its name.")

    def size_after(self, height: int, width: int) -> tuple[int, int]:
        """The height and width of the last feature map. A value below 1 means that the image is too small."""
        for kernel, stride in zip(self.kernels, self.strides, strict=True):
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        return height, width

    @property
    def least_side(self) -> int:
        side = 1
        for kernel, stride in zip(self.kernels[::-1], self.strides[::-1], strict=True):
            side = (side - 1) * stride + kernel
        return side


@dataclass(frozen=True, kw_only=True)
class NatureEncoderSettings(EncoderSettings):
    """The same settings, with the defaults of the Nature DQN paper."""

    channels: tuple[int, ...] = (32, 64, 64)
    kernels: tuple[int, ...] = (8, 4, 3)
    strides: tuple[int, ...] = (4, 2, 1)
    latent: int = 512
    layer_norm: bool = False
