"""A message as a safetensors file that is made part by part.

The library's `save` would copy an episode of camera frames twice, and hold up the thread that acts meanwhile.
"""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from distreplay.client.compression import BLOCK_HEAD, LEAST_LAG, compress

LEAST_FRAME_BYTES = 1000  # from which an observation's leaf counts as a frame


class _Stream(NamedTuple):
    data: bytearray
    lag: int


class Message:
    """With `compressing`, frames are compressed where that makes them smaller. `stacks` names the stacks of frames."""

    def __init__(
        self, episodes: Sequence[Mapping[str, np.ndarray]], compressing: bool = False, stacks: Collection[str] = ()
    ) -> None:
        self.id = secrets.token_hex(8)
        named = [(f"{index}/{name}", x) for index, tensors in enumerate(episodes) for name, x in tensors.items()]
        named.sort(key=lambda pair: -pair[1].itemsize)  # so that each is aligned
        header = {}
        offset = 0
        for name, values in named:
            offsets = [offset, offset + values.nbytes]
            header[name] = {"dtype": _dtype_name(values.dtype), "shape": values.shape, "data_offsets": offsets}
            offset += values.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        head = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)
        tensors = [(name.partition("/")[2], np.atleast_1d(values)) for name, values in named if values.size]
        streams = [_stream(name, values, name in stacks) if compressing else None for name, values in tensors]
        self.unpacked: int | None = None  # the size of the file, if this is its compressed form
        self._arrays = [head]
        if any(streams):
            self.unpacked = len(head) + offset
            for (_, values), stream in zip(tensors, streams, strict=True):
                self._arrays += _block(values, stream)
        else:
            self._arrays += [values for _, values in tensors]
        self.size = sum(array.nbytes for array in self._arrays)

    def part(self, start: int, size: int) -> bytes:
        """Return up to `size` bytes of the file, from `start` on."""
        chunks = []
        offset = 0
        for array in self._arrays:
            begin = max(start - offset, 0)
            end = min(start + size - offset, array.nbytes)
            if begin < end:
                chunks.append(_bytes_of(array, begin, end))
            offset += array.nbytes
        return b"".join(chunks)


def _stream(name: str, values: np.ndarray, is_stack: bool) -> _Stream | None:
    """Compress a tensor of frames."""
    lag = values.nbytes // len(values)
    if name.partition("/")[0] != "obs" or lag < LEAST_FRAME_BYTES:
        return None
    if is_stack and values.shape[1] > 1:  # each frame but the newest is a copy, from one frame less than a row before
        lag -= lag // values.shape[1]
    assert lag >= LEAST_LAG
    data = compress(partial(_bytes_of, values), values.nbytes, lag)
    return _Stream(data, lag) if data else None


def _block(values: np.ndarray, stream: _Stream | None) -> list[np.ndarray]:
    if stream is None:
        return [np.frombuffer(BLOCK_HEAD.pack(values.nbytes, 0, 0), np.uint8), values]
    head = BLOCK_HEAD.pack(values.nbytes, len(stream.data), stream.lag)
    return [np.frombuffer(head, np.uint8), np.frombuffer(stream.data, np.uint8)]


def _bytes_of(array: np.ndarray, begin: int, end: int) -> memoryview:
    """Some of the bytes that the array would have if it were contiguous. Only the rows that hold them are copied."""
    row_bytes = array.nbytes // len(array)
    first_row = begin // row_bytes
    rows = np.ascontiguousarray(array[first_row : -(-end // row_bytes)])
    skipped = first_row * row_bytes
    return rows.reshape(-1).view(np.uint8).data[begin - skipped : end - skipped]


def _dtype_name(dtype: np.dtype) -> str:
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
