"""Taking the images out of rows and compressing them, and putting them back.

Consecutive frames share most of their pixels, so each group of them gets a base: the value that each byte has most of
the time, which is the background. A frame is stored as its difference from the base, and needs no other frame.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from distreplay.core.jit import kernel
from distreplay.replay.frames.codecs import Codec
from distreplay.replay.frames.decoding import decode
from distreplay.replay.frames.refs import REF, ref_fields

GROUP = 32  # frames that share a base. With more, the differences grow by more than the bases shrink.
MAX_GROUP_BYTES = 2**30  # since a reference holds the distance to its base in 32 bits


def pack(
    rows: np.ndarray, dtype: np.dtype, codec: Codec | None, scenes: Sequence[int] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Turn rows that hold their images into rows of `dtype`, which refer to them, and the frames' bytes.

    `scenes` are the rows at which another background may begin. No group reaches across one.
    """
    packed = _without_frames(rows, dtype)
    images = {name: _bytes_of(rows, name) for name in ref_fields(dtype)}
    size = max(min(GROUP, MAX_GROUP_BYTES // (2 * rows.itemsize)), 1)
    writer = BlobWriter(codec, len(rows) * sum(frames.shape[1] for frames in images.values()))
    for group in _groups(len(rows), size, scenes):  # in the rows' order, so that the oldest rows hold the oldest bytes
        for name, frames in images.items():
            packed[name][group] = writer.add_group(frames[group])
    return packed, writer.finish()


def unpack(rows: np.ndarray, frames: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Undo `pack`. `dtype` is that of rows which hold their images."""
    whole = _without_frames(rows, dtype)
    for name in ref_fields(rows.dtype):
        _bytes_of(whole, name)[:] = decode(rows[name], frames, dtype[name].itemsize)
    return whole


class BlobWriter:
    """Compresses groups of frames into one array of blobs. `most` is the size of all the frames as they are."""

    def __init__(self, codec: Codec | None, most: int) -> None:
        self._codec, self._size = codec, 0
        self._out = np.empty(most, np.uint8)  # the pages that stay untouched take no memory

    def add_group(self, frames: np.ndarray) -> np.ndarray:
        """Add (N, bytes) frames, and return their references. A frame that repeats the one before shares its blob."""
        new = _differs_from_previous(frames)
        distinct = frames[new]  # a copy, and so contiguous
        refs = self._with_base(distinct) or [(*self._add(self._blob(frame)), 0, 0) for frame in distinct]
        return np.array(refs, REF)[new.cumsum() - 1]

    def finish(self) -> np.ndarray:
        self._out.resize(self._size, refcheck=False)  # in place, where a copy would double the memory for a moment
        return self._out

    def _with_base(self, frames: np.ndarray) -> list[tuple[int, int, int, int]] | None:
        """Add frames as differences from a base, or return None where that takes more bytes, as with noise."""
        if self._codec is None or len(frames) < 3:
            return None
        base, sample = _majority(frames), frames[len(frames) // 2]
        base_blob = self._blob(base)
        if len(base_blob) / len(frames) + len(self._blob(sample ^ base)) >= len(self._blob(sample)):
            return None
        blobs = [self._blob(difference) for difference in frames ^ base]
        if len(base_blob) + sum(map(len, blobs)) >= frames.size:
            return None
        base_start, base_size = self._add(base_blob)
        return [(start, size, start - base_start, base_size) for start, size in map(self._add, blobs)]

    def _blob(self, frame: np.ndarray) -> bytes:
        if self._codec and len(compressed := self._codec.compress(frame)) + 1 < len(frame):
            return self._codec.id.to_bytes() + compressed
        return frame.tobytes()

    def _add(self, blob: bytes) -> tuple[int, int]:
        start, self._size = self._size, self._size + len(blob)
        self._out.data[start : self._size] = blob
        return start, len(blob)


def _groups(count: int, size: int, scenes: Sequence[int]) -> Iterator[slice]:
    """Cut each scene into groups of `size` rows. Its last group also takes the rows that are left."""
    for start, stop in pairwise(sorted({0, *scenes, count})):
        starts = [start, *range(start + size, stop - size + 1, size)]
        for first, last in pairwise([*starts, stop]):
            yield slice(first, last)


def _without_frames(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return new rows of `dtype`, with those fields copied that have the same type in both."""
    new = np.zeros(len(rows), dtype)
    for name in dtype.names or ():
        if dtype[name] == rows.dtype[name]:
            new[name] = rows[name]
    return new


def _bytes_of(rows: np.ndarray, name: str) -> np.ndarray:
    """Return a view of one field as (N, bytes)."""
    assert rows.dtype.fields
    kind, offset = rows.dtype.fields[name][:2]
    return rows[:, None].view(np.uint8)[:, offset : offset + kind.itemsize]


def _differs_from_previous(frames: np.ndarray) -> np.ndarray:
    return np.append(True, (frames[1:] != frames[:-1]).any(1))[: len(frames)]


@kernel(nogil=True)
def _majority(frames: np.ndarray) -> np.ndarray:
    """Return the value that each byte has in most of up to 127 frames, where there is one (Boyer–Moore voting)."""
    leader, lead = np.zeros(frames.shape[1], np.uint8), np.zeros(frames.shape[1], np.int8)
    for t in range(len(frames)):
        frame = frames[t]
        for i in range(len(frame)):  # with no branches, so that it is vectorised
            value, leading, count = frame[i], leader[i], lead[i]
            agrees = (count == 0) | (leading == value)
            leader[i] = value if agrees else leading
            lead[i] = count + 2 * agrees - 1
    return leader
