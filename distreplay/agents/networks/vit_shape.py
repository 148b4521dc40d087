"""The architecture of a pretrained vision transformer. Loads no torch."""

from dataclasses import dataclass

from distreplay.core.errors import InputError
from distreplay.core.validation import number, whole

MOST = 2**15  # of any of its sizes


@dataclass(frozen=True, kw_only=True)
class ViTShape:
    width: int  # of a token
    layers: int
    heads: int
    hidden: int  # the width inside a block's MLP
    gated: bool  # whether that MLP is a SwiGLU
    patch: int  # the side of a patch, in pixels
    grid: int  # the patches along a side of the pictures that it was trained on
    eps: float  # of its layer norms

    def __post_init__(self) -> None:
        for name in ("width", "layers", "heads", "hidden", "patch", "grid"):
            whole(name, getattr(self, name), most=MOST)
        if self.width % self.heads:
            raise InputError(f"heads must divide the width, {self.width}, but there are {self.heads}.")
        number("eps", self.eps, above=0)

    @property
    def parameters(self) -> int:
        width = self.width
        mlp = (width + 1) * self.hidden * (1 + self.gated) + (self.hidden + 1) * width
        block = 4 * (width + 1) * width + mlp + 6 * width
        return self.layers * block + (3 * self.patch**2 + self.grid**2 + 5) * width
