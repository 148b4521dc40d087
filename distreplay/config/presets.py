"""The configs that come with the package."""

import os
from pathlib import Path

from distreplay.core.errors import InputError
from distreplay.core.validation import suggestion

_PACKAGE = Path(__file__).parent.parent
PRESETS = _PACKAGE / "launch" if (_PACKAGE / "launch").is_dir() else _PACKAGE.parent / "launch"


def presets() -> list[str]:
    """Return the names of the presets, sorted."""
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def describe(preset: str) -> str:
    """Return a preset's description, which is the comment at the top of its file."""
    lines = (PRESETS / f"{preset}.yaml").read_text(encoding="utf-8").splitlines()
    return " ".join(line.removeprefix("# ") for line in lines if line.startswith("# "))


def find_config(name: str, folder: Path = Path()) -> Path:
    """Return the file `name` in `folder`, or else the file of the preset of that name."""
    path = folder / os.path.expanduser(name)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    if name.removesuffix(".yaml") in presets():
        return PRESETS / f"{name.removesuffix('.yaml')}.yaml"
    hint = suggestion(name, presets()) or " `distreplay presets` lists them."
    raise InputError(f"{name} is neither a config file nor a preset.{hint}")
