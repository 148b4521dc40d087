"""Rendering: on machines that have no display, and into frames of one form."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from ctypes.util import find_library
from functools import cache
from glob import glob
from typing import Any

import gymnasium
import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.imports import described, first_line
from distreplay.core.values import from_torch
from distreplay.envs.registry import install_advice

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_GRAPHICS = ("mujoco", "OpenGL", "glfw", "pygame", "gymnasium.envs.mujoco.mujoco_rendering")


def use_headless_defaults() -> None:
    """Choose back ends that need no display. MuJoCo reads its variable on import, so call this first."""
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # under "dummy", highway-env draws blank frames
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if "MUJOCO_GL" not in os.environ and (backend := os.environ.get("PYOPENGL_PLATFORM") or _gl_backend()):
        os.environ["MUJOCO_GL"] = backend
    if os.environ.get("MUJOCO_GL") == "osmesa" and "OpenGL" not in sys.modules:
        # A CUDA build of torch imports Triton with its first optimiser. That crashes once OSMesa's LLVM is loaded.
        with contextlib.suppress(ImportError):
            import triton  # noqa: F401


class ByteFrames(gymnasium.Wrapper):
    """Applies `as_frame` to what an env renders."""

    def render(self) -> Any:
        return as_frame(self.env.render())


def as_frame(drawn: Any) -> Any:
    """Return what `render` gave as (H, W, 3) bytes. What is no picture is returned as it is.

    It may be a tensor, grey or RGBA, with its channels first, and hold floats in 0..1 or any numbers in 0..255. Several
    cameras, in a list, a dict or along a first axis, are set side by side.
    """
    drawn = from_torch(drawn)
    if isinstance(drawn, Mapping):
        return _side_by_side(drawn, drawn.values())
    if isinstance(drawn, list | tuple) or (isinstance(drawn, np.ndarray) and drawn.ndim == 4):
        return _side_by_side(drawn, drawn)
    if not isinstance(drawn, np.ndarray) or _is_frame(drawn) or not drawn.size or drawn.dtype.kind not in "biuf":
        return drawn
    picture = drawn[..., None] if drawn.ndim == 2 else drawn
    if picture.ndim == 3 and picture.shape[2] not in _CHANNELS:
        picture = np.moveaxis(picture, 0, -1)
    if picture.ndim != 3 or picture.shape[2] not in _CHANNELS:
        return drawn
    picture = picture.repeat(3, 2) if picture.shape[2] == 1 else picture[..., :3]
    if picture.dtype.kind in "bf" and picture.max() < 2:  # a bright light may take floats a little over 1
        picture = np.minimum(picture, 1) * 255.0
    return np.rint(picture).astype(np.uint8) if 0 <= picture.min() <= picture.max() <= 255 else drawn


def is_one_picture(drawn: Any) -> bool:
    """Whether a vector env has rendered one picture of all its envs, and not a frame for each."""
    shape: Any = getattr(drawn, "shape", ())
    return len(shape) == 3 and shape[2] in _CHANNELS


def why_no_frames(env: gymnasium.Env) -> str | None:
    """Try `env.render()`, and say why it gives no image, or None. An env that was never reset is reset."""
    try:
        return _fault_of_renderer(env)
    except Exception as error:  # a clip is optional, so no failure to draw one should stop a run
        return f"fails to render, with {described(error)}"


def can_render(env: gymnasium.Env) -> bool:
    return why_no_frames(env) is None


def frame_rate(env: gymnasium.Env) -> float:
    """The frames a second at which to play a video of the env."""
    if _is_dm_control(env):  # its render_fps holds a step's milliseconds
        return float(1 / env.get_wrapper_attr("dt"))
    return env.metadata.get("render_fps") or 30


def lower_quality(env: gymnasium.Env) -> None:
    """Turn off dm_control's shadows and anti-aliasing, which take five sixths of a frame's time without a GPU.

    Call it before the first frame is drawn, and only where no agent or learned reward sees the frames.
    """
    if _is_dm_control(env) and os.environ.get("MUJOCO_GL") == "osmesa":
        quality = env.get_wrapper_attr("physics").model.vis.quality
        quality.shadowsize = quality.offsamples = 0


def check_renderer(env: gymnasium.Env) -> None:
    """Raise an InputError that says what to install or change, unless the env can draw a frame."""
    if fault := _fault_of_renderer(env):
        raise InputError(f"env.pixels is on, but {env.spec.id if env.spec else 'the env'} {fault}")


def _fault_of_renderer(env: gymnasium.Env) -> str | None:
    """What to install or change, to follow the env's name. It raises an error of the env's own code."""
    if env.render_mode != "rgb_array":
        return (
            "has no rgb_array render mode. List that in the env's metadata['render_modes'], and take render_mode in "
            "its constructor."
        )
    if not (env.has_wrapper_attr("has_reset") and env.get_wrapper_attr("has_reset")):
        env.reset()
    try:
        frame = env.render()
    except Exception as error:
        if advice := install_advice(error):
            return f"cannot render. It needs {advice}"
        if not _from_graphics(error):
            raise
        return (
            f"cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({first_line(error)}). With no display, "
            "install OSMesa (`apt install libosmesa6`) and set MUJOCO_GL=osmesa, or use egl on a GPU."
        )
    if _is_frame(frame):
        return None
    found = f"{frame.shape} {frame.dtype}" if isinstance(frame, np.ndarray) else type(frame).__name__
    return f"renders {found}. It must return a picture, such as (H, W, 3) uint8, or a list of them."


def _is_frame(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)


def _side_by_side(drawn: Any, cameras: Iterable[Any]) -> Any:
    """Join the pictures of `cameras`, with black beneath the lower ones. Returns `drawn` if they are no pictures."""
    frames = [as_frame(camera) for camera in cameras]
    if not frames or not all(map(_is_frame, frames)):
        return drawn
    height = max(len(frame) for frame in frames)
    return np.concatenate([np.pad(frame, [(0, height - len(frame)), (0, 0), (0, 0)]) for frame in frames], 1)


@cache
def _gl_backend() -> str | None:
    """Pick a MuJoCo back end whose library is installed. With any other, MuJoCo fails even to import."""
    backends = [("osmesa", "OSMesa"), ("egl", "EGL")]
    if glob("/dev/dri/renderD*") or (glob("/dev/nvidia[0-9]*") and find_library("EGL_nvidia")):
        backends.reverse()
    return next((backend for backend, library in backends if find_library(library)), None)


def _is_dm_control(env: gymnasium.Env) -> bool:
    return type(env.unwrapped).__module__ == "shimmy.dm_control_compatibility"


def _from_graphics(error: BaseException) -> bool:
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    module = frame.f_globals.get("__name__", "")
    return module.startswith(_GRAPHICS) or type(error).__module__.startswith(_GRAPHICS)
