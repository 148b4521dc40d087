"""From references to pixels. The work is done in parts, by calls that release the GIL."""

import contextlib
import math
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from distreplay.core.errors import CorruptError
from distreplay.core.jit import kernel
from distreplay.core.machine import usable_cpus
from distreplay.replay.frames.codecs import CODECS

PART_BYTES = 2**22  # of pixels. A part's scratch space stays in the cache, and a part seldom needs the GIL.
LEAST_PART_BYTES = 2**19  # a smaller part does not pay for a thread
_NONE, _PLAIN = -1, 0  # in place of a codec's id: no blob, and one that is not compressed


def decode(
    refs: np.ndarray, frames: np.ndarray, size: int, threads: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """Return the frames of `size` bytes that (N,) references into `frames` name, as (N, size), in any `out`.

    With `threads`, the work is shared among as many threads as there are cores.
    """
    if out is None:
        out = np.empty((len(refs), size), np.uint8)
    frames = frames.view()
    frames.flags.writeable = False  # as those that came through Ray are, so that Numba compiles only once
    blobs = np.empty((len(refs), 2, 2), np.int64)  # the start and size of each frame's base, then of its own blob
    blobs[:, 0, 0], blobs[:, 0, 1] = refs["start"] - refs["base"], refs["base_size"]
    blobs[:, 1, 0], blobs[:, 1, 1] = refs["start"], refs["size"]
    cores = _cores() if threads else 1
    order = refs["start"].argsort()
    step = _part_rows(len(refs), size, cores)
    parts = [partial(_decode_part, blobs, order[i : i + step], frames, out) for i in range(0, len(refs), step)]
    futures: list[Future[None]] = []
    if cores > 1 and len(parts) > 1:
        with contextlib.suppress(RuntimeError):  # once the main thread has ended, a pool takes no more work
            futures = [_pool().submit(part) for part in parts[:-1]]
    # This thread works from the other end, on the parts that none of the others has begun.
    for i in reversed(range(len(parts))):
        if i >= len(futures) or futures[i].cancel():
            parts[i]()
    for future in futures:
        if not future.cancelled():
            future.result()
    return out


def _part_rows(rows: int, size: int, cores: int) -> int:
    """Return how many frames a part takes, so that each core gets as many parts."""
    parts = cores * max(math.ceil(rows * size / (cores * PART_BYTES)), 1)
    least = min(LEAST_PART_BYTES, PART_BYTES) // size
    return max(math.ceil(rows / parts), least, 1)


@cache
def _cores() -> int:
    return usable_cpus()


@cache
def _pool() -> ThreadPoolExecutor:
    """The caller's thread works too. The pool starts a thread only when a part waits for one."""
    return ThreadPoolExecutor(_cores() - 1, "distreplay-frames")


os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has the pool's queue, but none of its threads


def _decode_part(blobs: np.ndarray, rows: np.ndarray, frames: np.ndarray, out: np.ndarray) -> None:
    """Fill some `rows` of `out`, which are in the order of their blobs."""
    size = out.shape[1]
    distinct, codecs, uses = _distinct_blobs(blobs, rows, frames, size)
    scratch, places = np.empty((len(distinct), size), np.uint8), np.full(len(distinct), -1)
    filled = 0
    for codec in CODECS.values():
        if len(mine := np.flatnonzero(codecs == codec.id)):
            ends = np.frombuffer(codec.opening, np.uint8), np.frombuffer(codec.closing, np.uint8)
            codec.decompress(_stream(distinct[mine], frames, *ends), scratch[filled : filled + len(mine)].ravel())
            places[mine] = np.arange(filled, filled + len(mine))
            filled += len(mine)
    if filled != np.count_nonzero(codecs != _PLAIN):
        raise CorruptError("A stored frame lies outside its data, or was compressed with a codec that is not known.")
    _combine(distinct, places, uses, frames, scratch, rows, out)


@kernel(nogil=True)
def _distinct_blobs(blobs: np.ndarray, rows: np.ndarray, frames: np.ndarray, size: int) -> tuple:
    """List the blobs that `rows` need, with their codecs, and for each row the indices there of its base and its own.

    A blob that lies outside `frames` has the codec `_NONE`.
    """
    distinct, codecs = np.empty((2 * len(rows), 2), np.int64), np.empty(2 * len(rows), np.int64)
    uses, latest, count = np.full((len(rows), 2), _NONE), np.full(2, _NONE), 0
    for i, row in enumerate(rows):
        for k in range(2):
            start, length = blobs[row, k, 0], blobs[row, k, 1]
            if length == 0:
                continue
            if latest[k] == _NONE or distinct[latest[k], 0] != start:
                distinct[count, 0], distinct[count, 1], latest[k] = start, length, count
                if not (0 < length <= size and 0 <= start <= len(frames) - length):
                    codecs[count] = _NONE
                else:
                    codecs[count] = _PLAIN if length == size else frames[start] or _NONE
                count += 1
            uses[i, k] = latest[k]
    return distinct[:count], codecs[:count], uses


@kernel(nogil=True)
def _stream(blobs: np.ndarray, frames: np.ndarray, opening: np.ndarray, closing: np.ndarray) -> np.ndarray:
    """Join blobs, less their first bytes, into one stream for their codec."""
    stream = np.empty(len(opening) + blobs[:, 1].sum() - len(blobs) + len(closing), np.uint8)
    _copy(stream, opening)
    at = len(opening)
    for start, length in blobs:
        _copy(stream[at:], frames[start + 1 : start + length])
        at += length - 1
    _copy(stream[at:], closing)
    return stream


@kernel(nogil=True)
def _combine(
    blobs: np.ndarray,
    places: np.ndarray,
    uses: np.ndarray,
    frames: np.ndarray,
    scratch: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each row's frame. A blob's content is at its place in `scratch`, or with a place of -1 in `frames`."""
    size = out.shape[1]
    for i, row in enumerate(rows):
        base, own, target = uses[i, 0], uses[i, 1], out[row]
        if own == _NONE:
            target[:] = 0
            continue
        first = scratch[places[own]] if places[own] >= 0 else frames[blobs[own, 0] :][:size]
        if base == _NONE:
            _copy(target, first)
        else:
            second = scratch[places[base]] if places[base] >= 0 else frames[blobs[base, 0] :][:size]
            for j in range(size):
                target[j] = first[j] ^ second[j]


@kernel(nogil=True, inline="always")
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """Copy `source` to the start of `target`, many times faster than Numba's assignment to a slice."""
    for i in range(len(source)):
        target[i] = source[i]
