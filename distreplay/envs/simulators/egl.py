"""EnvPool's MuJoCo tasks draw through EGL. They end the process unless the system's library was loaded first."""

import ctypes
import sys
from functools import cache


@cache
def load_egl_first() -> bool:
    """Call it before importing envpool. Returns whether EGL is installed, and came in time."""
    if "envpool" in sys.modules:
        return False
    try:
        ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True
