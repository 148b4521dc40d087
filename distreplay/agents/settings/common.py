"""The settings that every agent has, and whether they fit a pair of spaces."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from distreplay.agents.augment.spec import BUILT_IN, AugmentSettings, SizeArgs, Step, check_kornia, plan
from distreplay.agents.preprocessing.images import ImageLayout, find_images
from distreplay.checks import number, one_of, whole
from distreplay.errors import InputError
from distreplay.spaces import Space


@dataclass(frozen=True)
class AuxBatchSpec:
    """A second batch that the learner must pass to `update`."""

    window: int = 0  # k above 0: `Windows` of k steps; 0: `Transitions`
    priority: str | None = None  # the named priority that it is drawn by; None: uniform
    return_to_go: bool = False  # it has the extra fields return_to_go and final_discount, and final_obs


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
        """The size of the last feature map; below 1 where the image is too small."""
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


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """What every agent has."""

    default_epsilon: ClassVar[float] = 0.0  # the top of the workers' ladder of random-action rates
    structural: ClassVar[tuple[str, ...]] = (
        "name",
        "hidden",
        "normalize",
        "images",
        "image_layout",
        "encoder",
    )

    name: str  # the algorithm
    lr: float = 3e-4  # Adam's learning rate
    hidden: tuple[int, ...] = (256, 256)  # the widths of each network's hidden layers
    tau: float = 0.005  # how far a target network moves toward its own; 1 copies it
    target_every: int = 1  # updates between those moves
    grad_clip: float | None = None  # the largest norm of each loss's gradient
    normalize: bool = False  # scale Box vectors by their running mean and deviation
    images: tuple[str, ...] | None = None  # the leaves that get an encoder; None: all that look like images
    image_layout: ImageLayout = "auto"  # where an image's channels are; auto refuses to guess
    encoder: EncoderSettings = EncoderSettings()  # used only where there are images
    augment: tuple[AugmentSettings, ...] = ()  # run in order on each training batch

    def __post_init__(self) -> None:
        number("lr", self.lr, above=0)
        whole("hidden", *self.hidden)
        number("tau", self.tau, above=0, most=1)
        whole("target_every", self.target_every)
        if self.grad_clip is not None:
            number("grad_clip", self.grad_clip, above=0)
        one_of("image_layout", self.image_layout, "auto", "channels_first", "channels_last")

    @property
    def side(self) -> AuxBatchSpec | None:
        """The second batch that `update` needs, if any."""
        return None

    @property
    def masks(self) -> tuple[int, float] | None:
        """The members and the Bernoulli rate of the bootstrap mask that each step needs, if any."""
        return None

    def foreign_code(self) -> list[str]:
        """The names of the parts of an update that are not this project's."""
        own = [name for name in (self.name, self.encoder.name) if name and ":" in name]
        return own + [entry.name for entry in self.augment if entry.name not in BUILT_IN]

    def structure(self) -> dict[str, Any]:
        """The settings that decide the shapes or meaning of saved weights, as JSON data."""
        values = asdict(self)
        structure = {name: values[name] for name in self.structural}
        if self.encoder.name is None:
            del structure["encoder"]["name"], structure["encoder"]["args"]
        structure["augment"] = [
            {"name": entry.name, "size": args.sides, "keys": entry.keys}
            for entry in self.augment
            if isinstance(args := entry.parsed(), SizeArgs)
        ]
        return json.loads(json.dumps(structure, default=int))

    def check(self, obs: Space, action: Space, *, try_kornia: bool = True) -> None:
        """Raise InputError unless an agent with these settings fits the spaces.

        Kornia augmentations are checked by running them, which loads torch and kornia.
        """
        self._check_action(action)
        steps = self._check_obs(obs)
        if try_kornia:
            check_kornia(steps)

    def _check_action(self, action: Space) -> None:
        raise NotImplementedError

    def _check_obs(self, obs: Space) -> list[Step]:
        if not any(leaf.low.size for leaf in obs.leaves.values()):
            raise InputError(f"The agent would see nothing: its observation is {obs}. Keep at least one key.")
        steps, images = plan(self.augment, obs, find_images(obs, self.image_layout, self.images))
        least = 1 if self.encoder.name else self.encoder.least_side
        for path, image in images.items():
            if min(image.size) < least:
                raise InputError(
                    f"agent.encoder needs images of at least {least}×{least}, and {path!r} reaches it as "
                    f"{image.size[0]}×{image.size[1]}. Use fewer or smaller agent.encoder.kernels and "
                    "strides, or set agent.images to [] to read it as a vector."
                )
        return steps

    def _refuse_action(self, action: Space, needed: str) -> None:
        """Refuse an action space of any kind but `needed`."""
        kind = action.tree["kind"]
        if kind != needed:
            ways_out = {"box": "Use sac or td3.", "discrete": "Use dqn."}
            raise InputError(
                f"agent.name is {self.name}, which needs a {needed.capitalize()} action space, but the env's "
                f"is {action}. {ways_out.get(kind, 'Wrap the env so that it takes one Discrete or one Box.')}"
            )
