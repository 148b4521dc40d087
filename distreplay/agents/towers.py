"""Which encoder each image goes through. Loads no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from distreplay.agents.networks.settings import EncoderSettings
from distreplay.agents.preprocessing.images import Image

DEFAULT_KEY = "agent.encoder"
MAX_PICTURE_SIDE = 224  # by default, as DINOv2 reads a picture


@dataclass(frozen=True)
class Tower:
    """One encoder, and the images of one size that it takes, joined along their channels."""

    key: str  # of its settings in a config
    settings: EncoderSettings
    images: dict[str, Image]

    @property
    def is_own(self) -> bool:
        """Whether a user's module takes this one image. That of `agent.encoder` takes the whole observation."""
        return self.settings.name is not None and self.key != DEFAULT_KEY

    @property
    def size(self) -> tuple[int, int]:
        return self._first.size

    @property
    def depth(self) -> int:
        return sum(image.depth for image in self.images.values())

    @property
    def pictures(self) -> int:
        """The RGB or grey pictures that a pretrained encoder makes of its one image."""
        return self.depth // self._first.colours

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of patches to which a pretrained encoder resizes a picture."""
        longer = max(self.size)
        scale = (self.settings.size or min(longer, MAX_PICTURE_SIDE)) / longer
        rows, columns = (max(round(side * scale / self.settings.vit.patch), 1) for side in self.size)
        return rows, columns

    @property
    def frozen_width(self) -> int:
        """The features that a pretrained encoder gives."""
        tokens = math.prod(self.grid) if self.settings.features == "patches" else 1
        return self.pictures * tokens * self.settings.vit.width

    @property
    def _first(self) -> Image:
        return next(iter(self.images.values()))


def plan_towers(
    images: Mapping[str, Image], default: EncoderSettings, chosen: Mapping[str, EncoderSettings]
) -> list[Tower]:
    """Give a tower of its own to each image that has `chosen` settings, or a pretrained encoder.

    The others share one for each size. The towers are in the order of their first images.
    """
    towers: dict[str | tuple[int, int], Tower] = {}
    for path, image in images.items():
        if path in chosen:
            towers[path] = Tower(f"agent.encoders.{path}", chosen[path], {path: image})
        else:
            group = path if default.is_pretrained else image.size
            towers.setdefault(group, Tower(DEFAULT_KEY, default, {})).images[path] = image
    return list(towers.values())
