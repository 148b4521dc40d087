"""DINOv2 (Oquab et al. 2023), a pretrained vision transformer, as a frozen encoder of one camera.

It is built from its architecture alone, so a saved policy needs neither the model's files nor `transformers`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distreplay.agents.networks.precision import MixedPrecision
from distreplay.agents.networks.vit_shape import ViTShape

MEAN = 0.485, 0.456, 0.406  # ImageNet's, which DINOv2 was trained with
DEVIATION = 0.229, 0.224, 0.225


class Block(nn.Module):
    """Self-attention and an MLP, each after a layer norm, and each scaled before it is added."""

    def __init__(self, shape: ViTShape) -> None:
        super().__init__()
        width = shape.width
        self.heads = shape.heads
        self.gated = shape.gated
        self.attention_norm = nn.LayerNorm(width, shape.eps)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.attention_out = nn.Linear(width, width)
        self.attention_scale = nn.Parameter(torch.ones(width))
        self.mlp_norm = nn.LayerNorm(width, shape.eps)
        self.mlp_in = nn.Linear(width, shape.hidden * (2 if shape.gated else 1))
        self.mlp_out = nn.Linear(shape.hidden, width)
        self.mlp_scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention_scale * self._attend(self.attention_norm(x))
        return x + self.mlp_scale * self._mlp(self.mlp_norm(x))

    def _attend(self, x: Tensor) -> Tensor:
        layers = self.query, self.key, self.value
        parts = (layer(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in layers)
        return self.attention_out(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))

    def _mlp(self, x: Tensor) -> Tensor:
        hidden = self.mlp_in(x)
        if not self.gated:
            return self.mlp_out(F.gelu(hidden))
        gate, value = hidden.chunk(2, 2)
        return self.mlp_out(F.silu(gate) * value)


class Dinov2(nn.Module):
    """The transformer, with random weights until those of `model` are loaded. None of them is trained."""

    def __init__(self, model: str, shape: ViTShape) -> None:
        super().__init__()
        self.model = model
        self.shape = shape
        self.patches = nn.Conv2d(3, shape.width, shape.patch, shape.patch)
        self.class_token = nn.Parameter(torch.randn(1, 1, shape.width))
        self.positions = nn.Parameter(torch.randn(1, 1 + shape.grid**2, shape.width))
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width, shape.eps)
        self.requires_grad_(False)

    def forward(self, pictures: Tensor, positions: Tensor) -> Tensor:
        """Normalised pictures (N, 3, H, W), and their patches' positions, to tokens (N, 1 + patches, width)."""
        patches = self.patches(pictures).flatten(2).transpose(1, 2) + positions
        first = (self.class_token + self.positions[:, :1]).expand(pictures.shape[0], -1, -1)
        return self.norm(self.blocks(torch.cat([first, patches], 1)))


class Resize(nn.Module):
    """Resizes the last two axes by two matrix products, which give the same result in torch and in ONNX."""

    def __init__(self, before: tuple[int, int], after: tuple[int, int], mode: str, antialias: bool) -> None:
        super().__init__()
        self.changes = before != after
        rows, columns = (
            F.interpolate(torch.eye(old)[None, None], (new, old), mode=mode, antialias=antialias)[0, 0]
            for old, new in zip(before, after, strict=True)
        )
        self.rows = nn.Buffer(rows, persistent=False)
        self.columns = nn.Buffer(columns.T.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.rows @ x @ self.columns if self.changes else x


class Dinov2Camera(MixedPrecision):
    """Float images (B, depth, H, W) to features (B, width): the class token of each picture, or its patches' tokens.

    Each of a stack's `pictures` goes through by itself, resized from `size` to a `grid` of patches.
    """

    def __init__(
        self, backbone: Dinov2, *, pictures: int, size: tuple[int, int], grid: tuple[int, int], gives_patches: bool
    ) -> None:
        super().__init__()
        shape = backbone.shape
        rows, columns = grid
        self.backbone = backbone
        self.width = pictures * (rows * columns if gives_patches else 1) * shape.width
        self._pictures = pictures
        self._gives_patches = gives_patches
        self.resize = Resize(size, (rows * shape.patch, columns * shape.patch), "bilinear", antialias=True)
        self.fit_positions = Resize((shape.grid, shape.grid), grid, "bicubic", antialias=False)
        self.mean = nn.Buffer(torch.tensor(MEAN)[:, None, None], persistent=False)
        self.deviation = nn.Buffer(torch.tensor(DEVIATION)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        pictures = self.resize(images.contiguous().unflatten(1, (self._pictures, -1)).flatten(0, 1))
        pictures = (pictures - self.mean) / self.deviation  # which also gives a grey picture three channels
        side = self.backbone.shape.grid
        table = self.backbone.positions[0, 1:].T.unflatten(1, (side, side))
        positions = self.fit_positions(table).flatten(1).T
        if self.precision == torch.float32:
            tokens = self.backbone(pictures, positions)
        else:
            with torch.autocast(images.device.type, self.precision, cache_enabled=False):
                tokens = self.backbone(pictures, positions).float()
        return (tokens[:, 1:] if self._gives_patches else tokens[:, 0]).reshape(-1, self.width)
