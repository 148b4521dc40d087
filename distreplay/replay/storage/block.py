"""Consecutive rows with all that they need: what a sender pushes, a store gives for saving, and a file holds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from distreplay.replay.frames.refs import NO_FRAMES, ReadRanges, collect, ranges_of, ref_fields, shift


class Block(NamedTuple):
    """The rows' references point into `frames`. So take blocks apart with `cut`, and put them together with `join`."""

    rows: np.ndarray
    priorities: dict[str, np.ndarray]  # by name, a value for each row
    frames: np.ndarray = NO_FRAMES  # bytes

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.frames.nbytes


def join(blocks: Sequence[Block]) -> Block:
    """Concatenate blocks. Joining rows as bytes spares NumPy a comparison of their dtypes."""
    rows = np.concatenate([block.rows.view(np.uint8) for block in blocks]).view(blocks[0].rows.dtype)
    priorities = {name: np.concatenate([block.priorities[name] for block in blocks]) for name in blocks[0].priorities}
    if not any(len(block.frames) for block in blocks):
        return Block(rows, priorities)
    sizes = np.array([len(block.frames) for block in blocks])
    moves = (sizes.cumsum() - sizes).repeat([len(block.rows) for block in blocks])
    for name in ref_fields(rows.dtype):
        shift(rows[name], moves)
    return Block(rows, priorities, np.concatenate([block.frames for block in blocks]))


def blank(count: int, dtype: np.dtype, priorities: Iterable[str]) -> Block:
    """Return rows that belong to no episode, and are never drawn."""
    return Block(np.zeros(count, dtype), {name: np.zeros(count) for name in priorities})


def cut(block: Block, start: int, stop: int) -> Block:
    """Return some rows of a block, with only the frames that they need. With no frames, the result is made of views."""
    rows = block.rows[start:stop]
    priorities = {name: values[start:stop] for name, values in block.priorities.items()}
    return with_frames(rows, priorities, ranges_of(block.frames)) if len(block.frames) else Block(rows, priorities)


def with_frames(rows: np.ndarray, priorities: dict[str, np.ndarray], read: ReadRanges) -> Block:
    """Make a block from a copy of some rows, and the frames that `read` gives for their references."""
    rows = rows.copy()
    return Block(rows, priorities, collect([rows[name] for name in ref_fields(rows.dtype)], read))
