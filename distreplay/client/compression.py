"""A compressed message: the header of its safetensors file as it is, and then the tensors' bytes in blocks.

A block begins with three numbers: the size of its bytes, the size of their zlib stream, and a lag. With a stream size
of 0 the bytes follow as they are. With a lag, the stream has each byte minus the one that lies `lag` bytes before it
in the block, modulo 256. For a lag of one frame, all that did not change from frame to frame becomes zeros.
"""

import struct
import zlib
from collections.abc import Callable
from typing import IO

import numpy as np

BLOCK_HEAD = struct.Struct("<QQQ")
LEAST_LAG = 256  # as a block is restored one lag at a time
MAX_BLOCKS = 65_536
CHUNK_BYTES = 2**20
WORTHWHILE = 0.9  # the share of their size above which bytes travel as they are


def compress(read: Callable[[int, int], memoryview], size: int, lag: int) -> bytearray | None:
    """Return the stream of a block, whose bytes `read(begin, end)` gives. None: they do not shrink, as with noise."""
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    stream = bytearray()
    for begin in range(0, size, CHUNK_BYTES):
        end = min(begin + CHUNK_BYTES, size)
        chunk = np.array(read(begin, end))
        if end > lag:
            earlier = np.asarray(read(max(begin - lag, 0), end - lag))
            chunk[len(chunk) - len(earlier) :] -= earlier
        stream += compressor.compress(chunk.data)
        if end > 2 * lag and len(stream) > WORTHWHILE * end:
            return None
    stream += compressor.flush()
    return stream if len(stream) <= WORTHWHILE * size else None


def decompress(file: IO[bytes], size: int) -> bytearray:
    """Return the safetensors file of `size` bytes that a compressed message stands for, or raise ValueError.

    It takes that much memory and a few chunks more, whatever the message holds.
    """
    plain = bytearray(size)
    out = np.frombuffer(plain, np.uint8)
    length = int.from_bytes(_read(file, 8), "little")
    done = 8 + length
    if done > size:
        raise ValueError(f"its header would have {length:,} bytes")
    plain[:8] = length.to_bytes(8, "little")
    _copy(file, out[8:done])
    for _ in range(MAX_BLOCKS):
        if done == size:
            break
        block_size, stream_size, lag = BLOCK_HEAD.unpack(_read(file, BLOCK_HEAD.size))
        if block_size > size - done or 0 < lag < LEAST_LAG:
            raise ValueError(f"a block has {block_size:,} bytes and the lag {lag:,}, with {size - done:,} bytes left")
        block = out[done : done + block_size]
        if stream_size:
            _inflate(file, stream_size, block)
            _add_earlier(block, lag)
        else:
            _copy(file, block)
        done += block_size
    if done < size or file.read(1):
        raise ValueError(f"it has over {MAX_BLOCKS:,} blocks, or bytes after its last")
    return plain


def _read(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise ValueError("it is cut short")
    return data


def _copy(file: IO[bytes], out: np.ndarray) -> None:
    for begin in range(0, len(out), CHUNK_BYTES):
        chunk = out[begin : begin + CHUNK_BYTES]
        chunk[:] = np.frombuffer(_read(file, len(chunk)), np.uint8)


def _inflate(file: IO[bytes], stream_size: int, out: np.ndarray) -> None:
    """Decode a stream that must fill `out` exactly."""
    inflater = zlib.decompressobj()
    unread = stream_size
    done = 0
    while not inflater.eof:
        data = inflater.unconsumed_tail
        if not data:
            data = _read(file, min(unread, CHUNK_BYTES))
            unread -= len(data)
        try:
            chunk = inflater.decompress(data, CHUNK_BYTES)
        except zlib.error as error:
            raise ValueError(f"a block is no zlib stream: {error}") from None
        if done + len(chunk) > len(out) or not (chunk or data):
            break
        out[done : done + len(chunk)] = np.frombuffer(chunk, np.uint8)
        done += len(chunk)
    else:
        if done == len(out) and not unread and not inflater.unused_data:
            return
    raise ValueError(f"a block does not unpack to its {len(out):,} bytes")


def _add_earlier(block: np.ndarray, lag: int) -> None:
    if not lag:
        return
    for begin in range(lag, len(block), lag):
        later = block[begin : begin + lag]
        later += block[begin - lag : begin - lag + len(later)]
