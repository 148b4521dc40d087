"""References to frames, and copying the frames that some references need.

A *blob* is the bytes of one frame. One of the frame's full size is the frame as it is. A shorter one is the id of a
codec and that codec's output. Where a reference has a *base*, the frame is its own blob's content XOR the base's.
A reference of all zeros is a frame of zeros.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

REF = np.dtype(
    [
        ("start", "<i8"),  # where its blob starts
        ("size", "<i4"),
        ("base", "<i4"),  # how many bytes before `start` its base's blob starts; 0 with no base
        ("base_size", "<i4"),
    ]
)
_BYTES = np.dtype(f"V{REF.itemsize}")
NO_FRAMES = np.empty(0, np.uint8)

ReadRanges = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from ascending starts and stops to those bytes, joined


@lru_cache(64)
def ref_fields(dtype: np.dtype) -> tuple[str, ...]:
    """Return the names of a row's fields that are references."""
    return tuple(name for name in dtype.names or () if dtype[name] == REF)


def shift(refs: np.ndarray, by: int | np.ndarray) -> None:
    """Update references in place, for blobs that have moved `by` bytes."""
    refs["start"] += by * (refs["size"] > 0).astype(np.int64)


def flat(refs: Iterable[np.ndarray]) -> np.ndarray:
    """Join arrays of references into a new flat one. As plain bytes, NumPy copies them many times faster."""
    return np.concatenate([part.view(_BYTES).ravel() for part in refs]).view(REF)


def distinct(refs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a reference to each frame that (N,) references name, and for each of those its index in the result."""
    names = np.where(refs["size"] > 0, refs["start"], -1)  # the frame of zeros has no blob
    _, first, index = np.unique(names, return_index=True, return_inverse=True)
    return refs.view(_BYTES)[first].view(REF), index


def collect(refs: Sequence[np.ndarray], read: ReadRanges) -> np.ndarray:
    """Return the blobs that some arrays of references need, each once, and point the references into the result."""
    every = flat(refs)
    own, based = every["size"] > 0, every["base"] > 0
    if not own.any():
        return NO_FRAMES
    wanted = np.concatenate((every["start"][own], (every["start"] - every["base"])[based]))
    starts, which = np.unique(wanted, return_inverse=True)
    sizes = np.empty(len(starts), np.int64)
    sizes[which] = np.concatenate((every["size"][own], every["base_size"][based]))
    stops = starts + sizes
    gaps = starts[1:] != stops[:-1]
    frames = read(starts[np.append(True, gaps)], stops[np.append(gaps, True)])

    moved, count = (sizes.cumsum() - sizes)[which], np.count_nonzero(own)
    every["start"][own] = moved[:count]
    every["base"][based] = every["start"][based] - moved[count:]
    done = 0
    for part in refs:
        part.view(_BYTES)[...] = every[done : done + part.size].view(_BYTES).reshape(part.shape)
        done += part.size
    return frames


def ranges_of(frames: np.ndarray) -> ReadRanges:
    """Return the function with which `collect` reads from an array."""
    return lambda starts, stops: np.concatenate([frames[a:b] for a, b in zip(starts, stops, strict=True)])
