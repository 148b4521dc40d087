"""Numba kernels whose cache on disk is checked before it is used.

Numba's own cache has no checksum, so a torn file fails or crashes every later process. It also numbers its files
through a shared index, where two processes that compile at once can each take the other's code.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from distreplay.core.files import replace_file, sealed, unsealed

# Options for a kernel that allocates nothing. Numba would count references to its arrays, atomically, in inner loops.
UNCOUNTED = {"_nrt": False}


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Like `numba.njit(cache=True, **options)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(**options)(function)
        compiled._cache = _CheckedCache(function)
        return compiled

    return decorate


class _CheckedCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        origin = repr((numba.__version__, self._impl.locator.get_source_stamp()))
        self._cache_file = _SealedFiles(Path(self.cache_path), self._impl.filename_base, origin)


class _SealedFiles:
    """One function's machine code, in a file for each signature. One that is damaged or stale is compiled again."""

    def __init__(self, folder: Path, function: str, origin: str) -> None:
        self._folder = folder
        self._function = function
        self._origin = origin

    def load(self, key: Any) -> Any:
        try:
            content = unsealed(self._path(key).read_bytes(), self._origin)
        except OSError:
            return None
        if content is None:
            return None
        saved_key, code = pickle.loads(content)
        return code if saved_key == key else None

    def save(self, key: Any, code: Any) -> None:
        with contextlib.suppress(OSError):  # on a full disk the kernel still runs
            replace_file(self._path(key), sealed(dumps((key, code)), self._origin))

    def _path(self, key: Any) -> Path:
        signature, machine, _ = key
        name = hashlib.sha256(repr((signature, machine)).encode()).hexdigest()[:16]
        return self._folder / f"{self._function}.{name}.nbc"
