"""Encoding frames as images and videos. A frame is `(H, W, 3)` uint8."""

import contextlib
import io
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from distreplay.core.errors import InputError
from distreplay.core.imports import require_extra


def encode_png(image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(_checked(image)).save(buffer, "PNG")
    return buffer.getvalue()


def encode_gif(frames: Iterable[np.ndarray], fps: float) -> bytes:
    """A looping GIF, at 50 frames a second at most: browsers slow anything faster to 10."""
    images = map(Image.fromarray, _checked_frames(frames, fps))
    milliseconds = 10 * max(round(100 / fps), 2)
    buffer = io.BytesIO()
    next(images).save(buffer, "GIF", save_all=True, append_images=images, duration=milliseconds, loop=0)
    return buffer.getvalue()


def grid(frames: np.ndarray) -> np.ndarray:
    """Tile frames `(N, H, W, 3)` into one nearly square image, with grey lines between them."""
    if not len(frames):
        raise InputError("A grid needs at least one frame.")
    height, width, _ = _checked(frames[0]).shape
    columns = math.ceil(math.sqrt(len(frames)))
    rows = math.ceil(len(frames) / columns)
    image = np.full((rows * (height + 1) - 1, columns * (width + 1) - 1, 3), 128, np.uint8)
    for index, frame in enumerate(frames):
        top, left = index // columns * (height + 1), index % columns * (width + 1)
        image[top : top + height, left : left + width] = frame
    return image


def check_video_path(path: str | Path) -> None:
    """Raise InputError if `write_video` could not write this path. Call it before making the frames."""
    path = Path(path)
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"{path} is not a kind of video that can be written. End the name in .gif or .mp4.")
    if path.suffix.lower() == ".mp4":
        require_extra("imageio_ffmpeg", "video", f"{path}, unlike a .gif,")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    if not (above := next(folder for folder in path.absolute().parents if folder.exists())).is_dir():
        raise InputError(f"{path} cannot be written, because {above} is a file. Choose another path.")


def write_video(path: str | Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Write a .gif, which is built in memory, or an .mp4, which is streamed. A failure leaves no file."""
    check_video_path(path)
    path = Path(path).absolute()
    partial = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another path.") from None
    try:
        if path.suffix.lower() == ".gif":
            partial.write_bytes(encode_gif(frames, fps))
        else:
            _write_mp4(partial, _checked_frames(frames, fps), fps)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_mp4(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    import imageio_ffmpeg

    # H.264 in the pixel format that players expect needs even sides.
    even = (np.pad(frame, [(0, n % 2) for n in frame.shape[:2]] + [(0, 0)], mode="edge") for frame in frames)
    first = next(even)
    writer = imageio_ffmpeg.write_frames(
        str(path), first.shape[1::-1], fps=fps, quality=8, macro_block_size=2, ffmpeg_log_level="error"
    )
    with contextlib.closing(writer):
        writer.send(None)
        for frame in chain([first], even):
            writer.send(frame.tobytes())


def _checked_frames(frames: Iterable[np.ndarray], fps: float) -> Iterator[np.ndarray]:
    if not 0 < fps < math.inf:
        raise InputError(f"fps must be above 0, not {fps}.")
    shape = None
    for frame in map(_checked, frames):
        shape = shape or frame.shape
        if frame.shape != shape:
            raise InputError(f"The frames of a video must have one size, but {frame.shape} follows {shape}.")
        yield frame
    if shape is None:
        raise InputError("A video needs at least one frame.")


def _checked(frame: np.ndarray) -> np.ndarray:
    frame = np.asarray(frame)
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
        raise InputError(f"A frame must be (H, W, 3) uint8, not {frame.shape} {frame.dtype}.")
    return frame
