"""Reading and writing the .npy files of a save, with no trust in their content."""

import contextlib
import io
import math
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distreplay.core.errors import CorruptError
from distreplay.core.files import read_bytes

_NPY_ERRORS = (SyntaxError, TypeError, ValueError, tokenize.TokenError)
PARSE_ERRORS = (zipfile.BadZipFile, struct.error, EOFError, KeyError, OverflowError, RuntimeError, *_NPY_ERRORS)


def open_array(path: Path, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Read a .npy file. It is not mapped into memory, where a read that fails would kill the process."""
    data = read_bytes(path)
    with parsing(path):
        return parse_array(data, dtype, shape)


def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Return the start of a .npy file, which the array's bytes follow."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def parse_array(data: bytes, dtype: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return the array in a .npy file, which must have this dtype and shape. With no shape, it may be any vector."""
    file = io.BytesIO(data)
    np.lib.format.read_magic(file)
    header = np.lib.format.read_array_header_1_0(file)
    values = np.frombuffer(data, dtype, offset=file.tell())
    shape = shape or values.shape
    if header != (shape, False, dtype) or len(values) != math.prod(shape):
        raise ValueError
    return values.reshape(shape).copy()


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in parsing a file's content into CorruptError."""
    try:
        yield
    except PARSE_ERRORS:
        raise CorruptError(f"{path} is cut short or corrupt.") from None
