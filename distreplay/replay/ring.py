"""Reading fields out of packed rows."""

from __future__ import annotations

import numpy as np

from distreplay.replay import kernels
from distreplay.replay.layout import Field

_EPISODE = Field("episode", (), np.dtype(np.int64), 0, 8)
_STEP = Field("step", (), np.dtype(np.int32), 8, 4)

Columns = dict[str, np.ndarray]


def read(words: np.ndarray, field: Field, slots: np.ndarray) -> np.ndarray:
    """(*slots.shape, *field.shape), as stored; zeros where a slot is -1."""
    out = np.empty(slots.shape + field.shape, field.dtype)
    kernels.gather(words, slots.ravel(), field.offset, field.size, out.ravel().view(np.uint8))
    return out


def observe(words: np.ndarray, field: Field, slots: np.ndarray) -> np.ndarray:
    """As `read`, with the frames of a stack put together."""
    if field.stack:
        slots = kernels.earlier(words, slots.ravel(), field.stack, True).reshape(*slots.shape, field.stack)
    return read(words, field, slots)


def identities(words: np.ndarray, slots: np.ndarray) -> Columns:
    return {"episode": read(words, _EPISODE, slots), "step": read(words, _STEP, slots)}
