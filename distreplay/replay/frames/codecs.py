"""The codecs. Each decodes many blobs in one call, which releases the GIL. Their library is imported at first use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distreplay.core.errors import CorruptError

_LZ4_PIECE = 2**21  # bytes of a frame in one block, whose limit is 4 MiB even where it grows


class Codec(NamedTuple):
    """Blobs that are put end to end, between `opening` and `closing`, are one stream in the codec's own format."""

    name: str
    id: int  # the first byte of its blobs
    compress: Callable[[np.ndarray], bytes]
    opening: bytes = b""
    closing: bytes = b""

    def decompress(self, stream: np.ndarray, out: np.ndarray) -> None:
        """Decode a stream that must fill `out` exactly."""
        library = _library()
        try:
            size = getattr(library, self.name).decompress_into(stream, out)
        except library.DecompressionError as error:
            raise CorruptError(f"Stored frames cannot be decoded as {self.name}: {error}") from None
        if size != len(out):
            raise CorruptError(f"Stored frames decode to {size:,} bytes, not {len(out):,}.")


def _library() -> Any:
    import cramjam

    return cramjam


def _lz4(frame: np.ndarray) -> bytes:
    """Compress to independent blocks of LZ4's frame format, each after its length."""
    compress, blob = _library().lz4.compress_block, b""
    for start in range(0, len(frame), _LZ4_PIECE):
        block = bytes(compress(frame[start : start + _LZ4_PIECE], store_size=False))
        blob += len(block).to_bytes(4, "little") + block
    return blob


def _zstd(frame: np.ndarray) -> bytes:
    return bytes(_library().zstd.compress(frame, level=1))


LZ4 = Codec("lz4", 1, _lz4, bytes.fromhex("04224d18607073"), bytes(4))  # independent blocks of 4 MiB, no checksums
ZSTD = Codec("zstd", 2, _zstd)
CODECS = {codec.name: codec for codec in (LZ4, ZSTD)}
