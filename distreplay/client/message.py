"""A message as a safetensors file that is made part by part.

The library's `save` would copy an episode of camera frames twice, and hold up the thread that acts meanwhile.
"""

import json
import secrets
from collections.abc import Mapping, Sequence

import numpy as np


class Message:
    def __init__(self, episodes: Sequence[Mapping[str, np.ndarray]]) -> None:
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
        self._arrays = [head, *(np.atleast_1d(values) for _, values in named if values.size)]
        self.size = len(head) + offset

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


def _bytes_of(array: np.ndarray, begin: int, end: int) -> memoryview:
    """Some of the bytes that the array would have if it were contiguous. Only the rows that hold them are copied."""
    row_bytes = array.nbytes // len(array)
    first_row = begin // row_bytes
    rows = np.ascontiguousarray(array[first_row : -(-end // row_bytes)])
    skipped = first_row * row_bytes
    return rows.reshape(-1).view(np.uint8).data[begin - skipped : end - skipped]


def _dtype_name(dtype: np.dtype) -> str:
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
