"""The settings of the image encoder, and the shapes and size limits of networks. Loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, get_args

from distreplay.agents.networks.vit_shape import ViTShape
from distreplay.core.applies import Needs, Only, Unless
from distreplay.core.errors import InputError
from distreplay.core.validation import one_of, whole

MAX_WIDTH = 2**24
MAX_LAYERS = 1024
MAX_SIDE = 2**14
MAX_COPIES = 4096
MAX_PARAMETERS = 10**10
MAX_QUANTILES = 1024
SMALL_MAP = 16  # fitted convolutions halve a feature map until neither side is longer
GRID_CHANNELS = (16,)  # these two are MinAtar's own network
GRID_LATENT = 128
EXPANSION = 4  # how much wider a block of the residual torso is inside
BLOCKS = 2  # in each stage of the residual encoder
POOLED = 6  # the longest side of its last map
COORDINATES = 2  # planes that the pooled encoder adds to an image
COSINES = 64  # in the embedding of a quantile's level
MAX_PICTURE = 2048  # the side to which a pretrained encoder may resize
DEFAULT_MODEL = "facebook/dinov2-small"
MODEL_CONFIG = "config.json"  # these two are the files of a pretrained model
MODEL_WEIGHTS = "model.safetensors"

CellName = Literal["lstm", "gru"]
EncoderKind = Literal["plain", "residual", "pooled", "dinov2"]
TorsoName = Literal["mlp", "layer_norm", "batch_norm", "residual"]
ActivationName = Literal["relu", "elu", "silu", "tanh"]


class TorsoSettings(Protocol):
    """The part of an agent's settings that describes its torsos."""

    @property
    def torso(self) -> TorsoName: ...
    @property
    def activation(self) -> ActivationName: ...
    @property
    def hidden(self) -> tuple[int, ...]: ...


class Conv(NamedTuple):
    """One convolution, and the height and width of its output."""

    channels: int
    kernel: int
    stride: int
    size: tuple[int, int]


@dataclass(frozen=True)
class MLPShape:
    """`copies` torsos with these layer widths, from the input to the output."""

    widths: tuple[int, ...]
    copies: int = 1
    layer_norm: bool = False  # after the last layer
    torso: TorsoName = "mlp"
    noisy: bool = False  # each weight has a deviation too
    rows: int = 1  # that it takes for each row of a batch

    @property
    def parameters(self) -> int:
        widths = self._layers
        count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
        if self.torso != "mlp":  # a norm's scale and bias stand in for each hidden bias
            count += sum(widths[1:-1])
        if self.torso == "batch_norm":  # the scale of the inputs' norm
            count += widths[0]
        if self.torso == "residual":  # the inputs' norm; the first layer has none, and the RMS norm has only a scale
            count += 2 * widths[0] - widths[1]
        return self.copies * (count * (1 + self.noisy) + 2 * widths[-1] * self.layer_norm)

    @property
    def activations(self) -> int:
        """The outputs of all its layers, for one row of a batch."""
        return self.copies * self.rows * sum(self._layers[1:])

    @property
    def _layers(self) -> tuple[int, ...]:
        if self.torso != "residual":
            return self.widths
        inputs, *hidden, outputs = self.widths
        return inputs, hidden[0], *(EXPANSION * hidden[0], hidden[0]) * len(hidden), outputs


def check_widths(name: str, widths: Sequence[int]) -> None:
    """Raise InputError unless `widths` is a list of layer widths within the limits."""
    if len(widths) > MAX_LAYERS:
        raise InputError(f"{name} must have at most {MAX_LAYERS:,} layers, not {len(widths):,}.")
    whole(name, *widths, most=MAX_WIDTH)
    if (count := MLPShape(tuple(map(int, widths))).parameters if widths else 0) > MAX_PARAMETERS:
        raise InputError(
            f"{name} makes a network of {count:,} parameters, and the limit is {MAX_PARAMETERS:,}. Use narrower layers."
        )


def check_torso(name: str, widths: Sequence[int], torso: str) -> None:
    """Raise InputError unless `widths` are within the limits, and can be the hidden layers of that torso."""
    check_widths(name, widths)
    if torso == "residual" and len(set(widths)) != 1:
        raise InputError(f"{name} must repeat one width, once for each block of a residual torso, not {list(widths)}.")


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """An encoder of images. The defaults are DrQ's convolutions."""

    # module:Class of your own, in place of this one; that of agent.encoder takes the whole observation
    name: str | None = None
    args: dict[str, Any] = field(default_factory=dict)  # its keyword arguments
    # convolutions; IMPALA's stages; convolutions of which each channel gives its largest value; or frozen DINOv2
    kind: Annotated[EncoderKind, Needs.CONVOLUTIONS, Needs.LARGE_IMAGES] = "plain"
    # of each convolution or stage; at most 1,024 values of up to 2^24
    channels: Annotated[tuple[int, ...], Needs.CONVOLUTIONS, Unless("kind", "dinov2")] = (32, 32, 32, 32)
    # The side of each one's kernel, up to 16,384. Default kernels and strides that do not fit become 3 × 3.
    kernels: Annotated[tuple[int, ...], Needs.CONVOLUTIONS, Only("kind", "plain")] = (3, 3, 3, 3)
    # each one's stride, up to 16,384; there is no padding
    strides: Annotated[tuple[int, ...], Needs.CONVOLUTIONS, Only("kind", "plain")] = (2, 1, 1, 1)
    # the width of the linear layer after them, up to 2^24; None: there is none
    latent: Annotated[int | None, Needs.CONVOLUTIONS] = 50
    # end with LayerNorm and tanh; False: with ReLU
    layer_norm: Annotated[bool, Needs.CONVOLUTIONS, Needs.LATENT] = True
    model: str = DEFAULT_MODEL  # of dinov2: a name on the Hugging Face hub, or a folder
    # of dinov2: the longer side to which it resizes a picture, up to 2,048; None: the picture's own, up to 224
    size: int | None = None
    features: Literal["class", "patches"] = "class"  # of dinov2: one token for a picture, or that of each patch
    # of dinov2: a run fills it in from the model, so that its files do without that
    architecture: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        one_of("kind", self.kind, *get_args(EncoderKind))
        self._check_pretrained()
        check_widths("channels", self.channels)
        if self.kind == "pooled" and not self.channels:
            raise InputError("channels is empty, but the pooled encoder needs a convolution. Give at least one width.")
        for name in ("kernels", "strides"):
            values = getattr(self, name)
            whole(name, *values, most=MAX_SIDE)
            if len(values) != len(self.channels) and not self._has_default_geometry and self.kind == "plain":
                raise InputError(
                    f"{name} must have one value for each of the {len(self.channels)} in channels, not {list(values)}."
                )
        whole("latent", self.latent, most=MAX_WIDTH, optional=True)
        if self.args and self.name is None:
            raise InputError("args are for an encoder of your own. Give its name.")

    def _check_pretrained(self) -> None:
        one_of("features", self.features, "class", "patches")
        whole("size", self.size, most=MAX_PICTURE, optional=True)
        if self.kind == "dinov2" and self.name:
            raise InputError(f"kind is dinov2, but name is {self.name}. An encoder is one or the other: remove one.")
        for name in ("model", "size", "features"):
            if not self.is_pretrained and getattr(self, name) != getattr(EncoderSettings, name):
                raise InputError(f"{name} is for a pretrained encoder, but kind is {self.kind}. Set kind to dinov2.")
        if self.architecture:
            try:
                ViTShape(**self.architecture)
            except (InputError, TypeError):
                raise InputError("architecture is not as a run writes it. Remove it.") from None

    @property
    def is_pretrained(self) -> bool:
        return self.kind == "dinov2"

    @property
    def vit(self) -> ViTShape:
        """The shape of a pretrained encoder, once `architecture` has been filled in."""
        return ViTShape(**self.architecture)

    def for_size(self, size: tuple[int, int]) -> Self:
        """These settings for one size of image. A grid too small for the stages or default kernels gets less."""
        fits = self.kind == "plain" and (not self._has_default_geometry or min(size) >= self._reach)
        if fits or self.kind in ("pooled", "dinov2") or max(size) > SMALL_MAP:
            return self
        defaults = type(self)
        channels = GRID_CHANNELS if tuple(self.channels) == defaults.channels else self.channels
        latent = min(self.latent or GRID_LATENT, GRID_LATENT) if self.latent == defaults.latent else self.latent
        return replace(
            self, kind="plain", channels=channels, kernels=defaults.kernels, strides=defaults.strides, latent=latent
        )

    def input_depth(self, depth: int) -> int:
        """The channels that the first convolution takes, for an image of `depth`."""
        return depth + COORDINATES if self.kind == "pooled" else depth

    def flat_width(self, depth: int, size: tuple[int, int]) -> int:
        """The number of values that the convolutions leave of an image."""
        if self.kind == "pooled":
            return sum(self.channels)
        for conv in self.convolutions(size):
            depth = conv.channels
            size = conv.size
        height, width = (min(side, POOLED) for side in size) if self.kind == "residual" else size
        return depth * height * width

    def convolutions(self, size: tuple[int, int]) -> list[Conv]:
        """The layers for an image of this size, which must be at least `least_side` each way.

        Where the default kernels and strides suit neither the image nor the number of channels, each layer gets a
        3×3 kernel, or a smaller one on a smaller map, and a stride of 2 while the map is large. So do the layers of
        the pooled encoder, the first of which pads its input.
        """
        layers = []
        if self.kind == "residual":  # a stage is a convolution, a pooling that halves the map, and blocks of two more
            for channels in self.channels:
                layers.append(Conv(channels, 3, 1, size))
                size = (size[0] + 1) // 2, (size[1] + 1) // 2
                layers += [Conv(channels, 3, 1, size)] * 2 * BLOCKS
            return layers
        fitted = self._has_default_geometry and (min(size) < self._reach or len(self.channels) != len(self.kernels))
        if self.kind == "pooled":
            fitted = True
            size = size[0] + 2, size[1] + 2
        for index, channels in enumerate(self.channels):
            if fitted:
                kernel = min(3, *size)
                stride = 1 + (max(size) > SMALL_MAP)
            else:
                kernel = self.kernels[index]
                stride = self.strides[index]
            size = (size[0] - kernel) // stride + 1, (size[1] - kernel) // stride + 1
            layers.append(Conv(channels, kernel, stride, size))
        return layers

    @property
    def least_side(self) -> int:
        """The shortest side of an image that the encoder can take."""
        return 1 if self.name or self.kind != "plain" or self._has_default_geometry else self._reach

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
    latent: int | None = 512
    layer_norm: bool = False


@dataclass(frozen=True, kw_only=True)
class ResidualEncoderSettings(EncoderSettings):
    """The same settings, with the defaults of Beyond The Rainbow."""

    kind: EncoderKind = "residual"
    channels: tuple[int, ...] = (32, 64, 64)
    latent: int | None = None
    layer_norm: bool = False
