"""Copies that write past the caches, for more bytes than those hold."""

import numpy as np

from distreplay.core.jit import UNCOUNTED, kernel
from distreplay.replay.storage.intrinsics import copy_bytes, prefetch, stream_line

_BLOCK = 8  # rows that `stream_rows` takes at a time


@kernel(inline="always")
def stream(target: int, source: int, size: int, ahead: int = 0) -> None:
    """Copy `size` bytes to memory that is not in the cache, without first reading what they overwrite.

    Meanwhile it prefetches as many from any address `ahead`.
    """
    start = min(-target % 64, size)
    stop = size - (size - start) % 64
    copy_bytes(target, source, start)
    for at in range(start, stop, 64):
        if ahead:
            prefetch(ahead + at)
        stream_line(target + at, source + at)
    copy_bytes(target + stop, source + stop, size - stop)


@kernel(nogil=True, **UNCOUNTED)
def stream_rows(table: np.ndarray, indices: tuple[np.ndarray, ...], outs: tuple[np.ndarray, ...]) -> None:
    """Do `outs[k][:] = table[indices[k]]` for each k. The indices are equally long, and the arrays C-ordered.

    They take turns, so that a frame which is in both `obs` and `next_obs` is read from memory once.
    """
    source = np.int64(table.ctypes.data)
    size = table.strides[0]
    count = len(indices[0])
    for first in range(0, count, _BLOCK):
        for k in range(len(indices)):
            index = indices[k]
            target = np.int64(outs[k].ctypes.data)
            for i in range(first, min(first + _BLOCK, count)):
                following = index[min(i + 1, count - 1)]
                stream(target + i * size, source + index[i] * size, size, source + following * size)
