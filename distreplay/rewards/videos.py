"""Reading videos: mp4 and gif files, and folders of frames. Loads no torch."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from distreplay.core.errors import InputError
from distreplay.core.imports import first_line, require_extra
from distreplay.core.machine import format_bytes, free_memory

MOVIES = (".mp4", ".m4v", ".mov")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
MIN_FRAMES = 4
MAX_FRAMES = 10_000
MAX_FILE_BYTES = 1_000_000_000
MAX_PIXELS = 4096 * 4096
DECODE_ERRORS = OSError, ValueError, RuntimeError, EOFError, IndexError, SyntaxError, Image.DecompressionBombError

Size = tuple[int, int]


@dataclass(frozen=True)
class Video:
    name: str
    frames: np.ndarray  # (T, H, W, 3) uint8


def resized(frame: np.ndarray | Image.Image, size: Size) -> np.ndarray:
    """Resize a frame bicubically to (H, W, 3) uint8. Fitting and labelling share this, to see the same pixels."""
    if isinstance(frame, np.ndarray):
        if frame.dtype != np.uint8 or frame.ndim not in (2, 3) or frame.shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputError(f"A frame must be (H, W, 3) uint8, or grey, not {frame.shape} {frame.dtype}.")
        if frame.shape == (*size, 3):
            return frame
        frame = Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
    if frame.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        frame = Image.fromarray((np.asarray(frame) >> 8).astype(np.uint8))
    return np.asarray(frame.convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC))


def make_video(name: str, frames: Iterable[np.ndarray | Image.Image], size: Size) -> Video:
    """Resize frames into a video. Repeated frames are dropped, since no encoder could order them in time."""
    kept: list[np.ndarray] = []
    for count, frame in enumerate(frames, 1):
        _check_length(name, count)
        small = resized(frame, size)
        if not kept or not np.array_equal(small, kept[-1]):
            kept.append(small)
    if len(kept) < MIN_FRAMES:
        raise InputError(f"{name} is too short: it has {len(kept)} different frames, and {MIN_FRAMES} are needed.")
    if (needed := 2 * len(kept) * kept[0].nbytes) > free_memory():
        raise InputError(f"{name} needs {format_bytes(needed)} more memory than is free. Lower the size.")
    return Video(name, np.array(kept))


def read_videos(folder: Path, size: Size) -> list[Video]:
    """Read each mp4, gif and folder of frames in `folder` or below it. Other files are ignored."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a folder of videos, or a Minari dataset.")
    sources = list(_find(folder, {folder.resolve()}))
    if not sources:
        raise InputError(f"{folder} holds no video: no .mp4 or .gif file, and no folder of frames.")
    for path, files in sources:  # all of them before the first is decoded
        _check_length(str(path), len(files))
        for file in files:
            if (found := file.stat().st_size) > MAX_FILE_BYTES:
                limit = format_bytes(MAX_FILE_BYTES)
                raise InputError(f"{file} has {format_bytes(found)}, and the limit is {limit}. Cut or shrink it.")
    return [
        make_video(str(path), (frame for file in files for frame in _frames(file)), size) for path, files in sources
    ]


def _find(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, list[Path]]]:
    entries = sorted((p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX"))), key=_natural_order)
    files = [path for path in entries if path.is_file()]
    videos = [path for path in files if path.suffix.lower() in (*MOVIES, ".gif")]
    folders = [path for path in entries if path.is_dir() and path.resolve() not in seen]
    pictures = [path for path in files if path.suffix.lower() in PICTURES]
    seen.update(path.resolve() for path in folders)
    below = [source for path in folders for source in _find(path, seen)]
    if pictures and not videos and not below:  # beside videos, a picture is a thumbnail
        yield folder, pictures
    yield from ((path, [path]) for path in videos)
    yield from below


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that compares the numbers in names by value, so that 2 comes before 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", path.stem.casefold())]


def _frames(path: Path) -> Iterator[np.ndarray | Image.Image]:
    try:
        if path.suffix.lower() in MOVIES:
            yield from _movie(path)
            return
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(path, formats=("GIF", "PNG", "JPEG", "BMP", "WEBP"))
        with opened as image:
            _check_pixels(path, *image.size)
            if path.suffix.lower() == ".gif":
                _check_length(str(path), getattr(image, "n_frames", 1))
                yield from (frame.convert("RGB") for frame in ImageSequence.Iterator(image))
            else:
                yield ImageOps.exif_transpose(image)
    except InputError:
        raise
    except DECODE_ERRORS as error:
        raise InputError(f"{path} cannot be decoded ({first_line(error)}). Remove it, or export it again.") from None


def _movie(path: Path) -> Iterator[np.ndarray]:
    require_extra("imageio_ffmpeg", "video", str(path))
    import imageio_ffmpeg

    # Left to guess the format, ffmpeg would follow a playlist that is named .mp4 to other files or hosts.
    only_mp4 = ["-protocol_whitelist", "file", "-f", "mov"]
    with contextlib.closing(imageio_ffmpeg.read_frames(str(path.absolute()), input_params=only_mp4)) as reader:
        about = next(reader)
        width, height = about["size"]
        _check_pixels(path, width, height)
        _check_length(str(path), int(about["duration"] * about["fps"]))
        for data in reader:
            yield np.frombuffer(data, np.uint8).reshape(height, width, 3)


def _check_length(name: str, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise InputError(f"{name} has at least {frames:,} frames, and the limit is {MAX_FRAMES:,}. Cut it.")


def _check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{path} is {width}×{height}, and the limit is {MAX_PIXELS:,} pixels a frame. Shrink it.")
