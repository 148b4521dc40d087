"""Finding a user's function by its import path."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from distreplay.errors import InputError


def import_path(path: str, what: str) -> Callable[..., Any]:
    """`module:name`. A module that is not installed is looked for in the working folder."""
    module, _, name = path.partition(":")
    if not name.isidentifier() or not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{what} must be written module:name, not {path!r}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise InputError(f"{what} {path} was not found: there is no module {error.name}. Install it.") from None
    if not callable(found):
        raise InputError(f"{what} {path} was not found: {module} has no function or class {name}.")
    return found
