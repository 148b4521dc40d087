"""Running ManiSkill on a machine that cannot render.

Its tasks make materials and textures even with rendering off, and each of those needs a Vulkan device.
"""

import sys
from functools import cache
from typing import Any

NO_DEVICE = ("failed to find a rendering device", "vk::")  # in SAPIEN's errors
LOOKS = ("RenderMaterial", "RenderTexture2D")


class Unseen:
    """Stands for a material or a texture. It takes any arguments and any calls, and nothing ever draws it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


@cache
def leave_out_materials() -> None:
    """If SAPIEN can make no material here, put `Unseen` in the place of its classes. The physics stays as it is."""
    import sapien

    try:
        sapien.render.RenderMaterial()
    except RuntimeError:
        modules = [module for name, module in sys.modules.items() if name.startswith(("sapien", "mani_skill"))]
        for name in LOOKS:
            for module in modules:
                if name in vars(module):
                    setattr(module, name, Unseen)
