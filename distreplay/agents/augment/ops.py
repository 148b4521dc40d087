"""The built-in augmentations and a user's own, on tensors: images (B, ..., H, W) of any dtype, or states (B, ...).

`op(x)` gives every row its own draw. To change several tensors alike, take `draw = op.draw(x)` and pass it
as `op(x, draw)`. The draw of a shift, crop or translation is (B, 2): each row's offsets, down and right.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distreplay.agents.augment.spec import AugmentSettings, CropArgs, NoiseArgs, ScaleArgs, ShiftArgs, TranslateArgs
from distreplay.agents.preprocessing.pixels import as_float, stacked
from distreplay.agents.tracing import tracing
from distreplay.core.errors import InputError
from distreplay.core.imports import call_path, shape_of

LARGE = 10_000  # values in a row, from which a CPU copies row by row faster than it gathers


class Op:
    def __call__(self, x: Tensor, draw: Any = None) -> Tensor:
        return self.apply(x, self.draw(x) if draw is None else draw)

    def draw(self, x: Tensor) -> Any:
        """Sample the random parameters for each row of `x`."""
        raise NotImplementedError

    def apply(self, x: Tensor, draw: Any) -> Tensor:
        raise NotImplementedError

    def clean(self, x: Tensor) -> Tensor:
        """Return `x` at the size that `apply` gives, with no randomness. An acting agent sees this."""
        return x


class Shift(ShiftArgs, Op):
    """Pad, then crop back. Offsets lie in 0..2·pad, and (pad, pad) changes nothing."""

    def draw(self, x: Tensor) -> Tensor:
        return _offsets(x, 2 * self.pad, 2 * self.pad)

    def apply(self, x: Tensor, draw: Tensor) -> Tensor:
        pad = self.pad
        height, width = self.size_after(*x.shape[-2:])
        plain = x.is_cpu and x.dtype in (torch.uint8, torch.float32) and not x.requires_grad and not tracing()
        if plain and x[0].numel() >= LARGE:
            return torch.from_numpy(_slide(x.numpy(), (draw - pad).tolist(), self.fill == "zeros"))
        if self.fill == "zeros":
            return _windows(F.pad(x, (pad,) * 4), draw, height, width)
        # Block copies: F.pad replicates one element at a time.
        padded = x.new_empty(*x.shape[:-2], height + 2 * pad, width + 2 * pad)
        band = padded[..., pad : pad + height, :]
        band[..., pad : pad + width] = x
        band[..., :pad] = x[..., :1]
        band[..., pad + width :] = x[..., -1:]
        padded[..., :pad, :] = band[..., :1, :]
        padded[..., pad + height :, :] = band[..., -1:, :]
        return _windows(padded, draw, height, width)


class Crop(CropArgs, Op):
    """Cut out a smaller image. Offsets place its corner in the original."""

    def draw(self, x: Tensor) -> Tensor:
        return _offsets(x, *_slack(self, x))

    def apply(self, x: Tensor, draw: Tensor) -> Tensor:
        return _windows(x, draw, *self.size_after(*x.shape[-2:]))

    def clean(self, x: Tensor) -> Tensor:
        down, right = _slack(self, x)
        height, width = self.sides
        return x.narrow(-2, down // 2, height).narrow(-1, right // 2, width)


class Translate(TranslateArgs, Op):
    """Lay the image on a larger black canvas. Offsets place its corner on the canvas."""

    def draw(self, x: Tensor) -> Tensor:
        return _offsets(x, *_slack(self, x))

    def apply(self, x: Tensor, draw: Tensor) -> Tensor:
        down, right = _slack(self, x)
        corner = torch.stack([down - draw[:, 0], right - draw[:, 1]], 1)
        return _windows(F.pad(x, (right, right, down, down)), corner, *self.sides)

    def clean(self, x: Tensor) -> Tensor:
        down, right = _slack(self, x)
        return F.pad(x, (right // 2, right - right // 2, down // 2, down - down // 2))


class Scale(ScaleArgs, Op):
    """Amplitude scaling."""

    def draw(self, x: Tensor) -> Tensor:
        return x.new_empty(_per_row(x) if self.per == "row" else x.shape).uniform_(self.low, self.high)

    def apply(self, x: Tensor, draw: Tensor) -> Tensor:
        return x * draw


class Noise(NoiseArgs, Op):
    """Gaussian noise on a share of the rows."""

    def draw(self, x: Tensor) -> Tensor:
        return x.new_empty(x.shape).normal_(0, self.std) * x.new_empty(_per_row(x)).bernoulli_(self.share)

    def apply(self, x: Tensor, draw: Tensor) -> Tensor:
        return x + draw


class PluginOp(Op):
    """Runs a user's function. Its draw is a seed for torch, so tensors that share one get the same random numbers."""

    def __init__(self, entry: AugmentSettings, on_images: bool) -> None:
        self._what = f"agent.augment {entry.name}"
        self._on_images = on_images
        self._function = call_path(entry.name, "agent.augment", {}, entry.args)
        if not callable(self._function):
            raise InputError(f"{self._what} must return a function of a batch, not {shape_of(self._function)}.")

    def draw(self, x: Tensor) -> int:
        return int(torch.randint(2**62, ()))

    def apply(self, x: Tensor, draw: int) -> Tensor:
        if isinstance(self._function, nn.Module):
            self._function.to(x.device)
        given = (as_float(stacked(x)) if self._on_images else x).clone()
        with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
            torch.default_generator.manual_seed(draw)
            if x.is_cuda:
                torch.cuda.manual_seed(draw)
            result = self._function(given)
        if not isinstance(result, Tensor) or result.shape != given.shape:
            raise InputError(
                f"{self._what} must return a tensor of shape {tuple(given.shape)}, not {shape_of(result)}."
            )
        return result.reshape(x.shape)


OPS: dict[str, type[Op]] = {"shift": Shift, "crop": Crop, "translate": Translate, "scale": Scale, "noise": Noise}


def _per_row(x: Tensor) -> tuple[int, ...]:
    return len(x), *(1,) * (x.ndim - 1)


def _slack(op: Crop | Translate, x: Tensor) -> tuple[int, int]:
    height, width = op.size_after(*x.shape[-2:])
    return abs(height - x.shape[-2]), abs(width - x.shape[-1])


def _offsets(x: Tensor, down: int, right: int) -> Tensor:
    return torch.stack([torch.randint(most + 1, (len(x),), device=x.device) for most in (down, right)], 1)


def _windows(x: Tensor, corner: Tensor, height: int, width: int) -> Tensor:
    """Cut a window out of each row of `x` at that row's `corner`, with one gather from a view of all windows."""
    every = stacked(x).unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 1, 4, 5)
    chosen = every[torch.arange(len(x), device=x.device), corner[:, 0], corner[:, 1]]
    return chosen.reshape(*x.shape[:-2], height, width)


def _slide(x: np.ndarray, moves: list[list[int]], zeros: bool) -> np.ndarray:
    """Shift each row with one copy of its memory, then mend the borders, where neighbouring lines wrapped in."""
    order = np.argsort(x.strides[1:])[::-1]  # a row's axes as they lie in memory
    out = np.empty((len(x), *np.take(x.shape[1:], order)), x.dtype).transpose(0, *(np.argsort(order) + 1))
    height, width = x.shape[-2:]
    for source, target, (down, right) in zip(x, out, moves, strict=True):
        flat_source = source.transpose(order).reshape(-1)
        flat_target = target.transpose(order).reshape(-1)
        move = (down * out.strides[-2] + right * out.strides[-1]) // x.itemsize
        size = len(flat_source) - abs(move)
        flat_target[max(-move, 0) :][:size] = flat_source[max(move, 0) :][:size]
        if right:
            edge, border = (0, range(-right)) if right < 0 else (width - 1, range(width - right, width))
            line = 0 if zeros else target[..., edge - right].copy()
            for column in border:
                target[..., column] = line
        if down:
            edge, band = (0, slice(-down)) if down < 0 else (height - 1, slice(height - down, height))
            target[..., band, :] = 0 if zeros else target[..., edge - down, None, :]
    return out
