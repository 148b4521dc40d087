"""Rendering on machines that have no display."""

import contextlib
import os
import sys
import traceback
from ctypes.util import find_library
from functools import cache
from glob import glob
from typing import Any

import gymnasium
import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.imports import first_line
from distreplay.envs.registry import install_advice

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
    """Turns frames of floats in 0..1, such as MinAtar's, into the bytes that `rgb_array` stands for."""

    def render(self) -> Any:
        return as_bytes(self.env.render())


def as_bytes(frame: Any) -> Any:
    """Turn a frame of floats in 0..1 into bytes. Anything else is returned as it is."""
    is_floats = isinstance(frame, np.ndarray) and frame.dtype.kind == "f" and frame.size > 0
    if is_floats and 0 <= frame.min() <= frame.max() <= 1:
        return np.rint(frame * 255).astype(np.uint8)
    return frame


def can_render(env: gymnasium.Env) -> bool:
    """Whether `env.render()` gives an image, found by trying. An env that was never reset is reset."""
    try:
        check_renderer(env)
    except Exception:  # a clip is optional, so no failure to draw one should stop a run
        return False
    return True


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
    name = env.spec.id if env.spec else "The env"
    if env.render_mode != "rgb_array":
        raise InputError(
            f"env.pixels is on, but {name} has no rgb_array render mode. Turn it off, or list rgb_array "
            "in the env's metadata['render_modes'] and take render_mode in its constructor."
        )
    if not (env.has_wrapper_attr("has_reset") and env.get_wrapper_attr("has_reset")):
        env.reset()
    try:
        frame = env.render()
    except Exception as error:
        if advice := install_advice(error):
            raise InputError(f"env.pixels is on, and to render, {name} needs {advice}") from None
        if not _from_graphics(error):
            raise
        raise InputError(
            f"env.pixels is on, but {name} cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} "
            f"({first_line(error)}). With no display, install OSMesa (`apt install libosmesa6`) and set "
            "MUJOCO_GL=osmesa, or use egl on a GPU."
        ) from None
    if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.shape[2:] != (3,):
        found = f"{frame.shape} {frame.dtype}" if isinstance(frame, np.ndarray) else type(frame).__name__
        raise InputError(f"env.pixels is on, but {name} renders {found}. It must return (H, W, 3) uint8.")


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
