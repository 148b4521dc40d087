"""The tensors of a message, as views of its bytes. The safetensors library would copy them all."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from distreplay.client.protocol import MAX_EPISODES
from distreplay.core.errors import InputError

Tensors = Mapping[str, np.ndarray]
Buffer = Any  # bytes, or whatever else `memoryview` takes

MAX_HEADER_BYTES = 8_000_000  # once parsed, JSON can take 25 times its size
DTYPES = {
    "BOOL": "u1",
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}


class NotAMessage(InputError):
    """The bytes are no message at all, where another InputError is about an episode in one."""


def episodes_in(body: Buffer) -> list[Tensors]:
    """Return the tensors of each episode, by their names within it."""
    try:
        tensors = _tensors(memoryview(body))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error!r:.200}"
        raise NotAMessage(f"The message is cut short, or is no safetensors file of NumPy's dtypes: {cause}") from None
    episodes: dict[str, dict[str, np.ndarray]] = {}
    for name, values in tensors.items():
        index, _, rest = name.partition("/")
        episodes.setdefault(index, {})[rest] = values
    if not 0 < len(episodes) <= MAX_EPISODES or episodes.keys() != set(map(str, range(len(episodes)))):
        raise NotAMessage(
            f"A message has 1 to {MAX_EPISODES} episodes, whose tensors are named 0/obs, 1/obs and so on."
        )
    return [episodes[str(index)] for index in range(len(episodes))]


def _tensors(body: memoryview) -> dict[str, np.ndarray]:
    """Parse a safetensors file: the length of a JSON header, that header, and the tensors' bytes end to end."""
    length = int.from_bytes(body[:8], "little")
    if length > min(len(body) - 8, MAX_HEADER_BYTES):
        raise ValueError(f"its header would have {length:,} bytes")
    header = json.loads(str(body[8 : 8 + length], "utf-8"))
    header.pop("__metadata__", None)
    data = body[8 + length :]
    tensors = {}
    end = 0
    for name, about in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype = np.dtype(DTYPES[about["dtype"]])
        shape = about["shape"]
        if not isinstance(shape, list) or len(shape) > 32 or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError(f"{name} has no valid shape")
        start = end
        end += math.prod(shape) * dtype.itemsize
        if about["data_offsets"] != [start, end] or end > len(data):
            raise ValueError(f"{name} is not where its shape and the tensors before it put it")
        values = np.frombuffer(data[start:end], dtype).reshape(shape)
        tensors[name] = np.asarray(values != 0) if about["dtype"] == "BOOL" else values
    if end != len(data):
        raise ValueError("there are bytes after its last tensor")
    return tensors
