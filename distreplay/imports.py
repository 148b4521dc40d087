"""Finding a user's code by its import path, and the files beside it."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from distreplay.errors import InputError

_folders: list[Path] = []  # that of the present run, if it has one
_earlier: set[Path] = set()  # of all the runs of this process


@dataclass(frozen=True, kw_only=True)
class Plugin:
    name: str  # module:name
    args: dict[str, Any] = field(default_factory=dict)  # its keyword arguments


def look_in(folder: Path | None) -> None:
    """Find modules and files there from now on, if this machine has it, and after that in the working folder."""
    before, _folders[:] = list(_folders), [folder.absolute()] if folder and folder.is_dir() else []
    if _folders in ([], before):
        return
    folder = _folders[0]
    for earlier in _earlier - {folder}:  # another run of this process may have had modules of the same names
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            source = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            was_there = source == earlier / f"{top}.py" or source.is_relative_to(earlier / top)
            if was_there and has_module(folder, top):
                del sys.modules[name]
    later = {"", os.getcwd(), str(folder), *map(str, _earlier)}
    sys.path.insert(next((i for i, entry in enumerate(sys.path) if entry in later), len(sys.path)), str(folder))
    _earlier.add(folder)


def has_module(folder: Path, name: str) -> bool:
    if not name.isidentifier() or name == "distreplay":
        return False
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))


def searched() -> str:
    return " or ".join(dict.fromkeys(map(str, (*_folders, Path.cwd()))))


def own_file(value: Any, folder: Path | None = None) -> Path | None:
    """The file that a setting such as `arm.xml` names, in `folder` or where `look_in` says."""
    if not isinstance(value, str) or os.path.isabs(value) or not os.path.splitext(value)[1]:
        return None
    found = (base / value for base in ([folder] if folder else [*_folders, Path.cwd()]))
    return next(filter(os.path.isfile, found), None)


def with_own_files(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: str(file) if (file := own_file(value)) else value for name, value in arguments.items()}


def import_module(name: str) -> ModuleType:
    """A console script does not look in the working folder itself."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if name not in sys.modules:
        importlib.invalidate_caches()  # a notebook may have written the file just now
    return importlib.import_module(name)


def is_import_path(text: Any) -> bool:
    module, _, name = text.partition(":") if isinstance(text, str) else ("", "", "")
    return name.isidentifier() and all(part.isidentifier() for part in module.split("."))


def import_path(path: str, what: str) -> Callable[..., Any]:
    """`module:name`."""
    if not is_import_path(path):
        raise InputError(f"{what} must be written module:name, not {path!r}.")
    module, _, name = path.partition(":")
    try:
        found = getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{what} {path} was not found: there is no module {error.name}, installed or in {searched()}."
        ) from None
    except Exception as error:
        raise InputError(f"{what} {path} cannot be imported: {described(error)}") from None
    if not callable(found):
        raise InputError(f"{what} {path} was not found: {module} has no function or class {name}.")
    return found


def call_path(path: str, what: str, given: Mapping[str, Any], args: Mapping[str, Any]) -> Any:
    """Call it with the values of `given` in their order, then the user's `args`."""
    make = import_path(path, what)
    require_signature(make, f"{what} {path}", list(given), args)
    return make(*given.values(), **with_own_files(args))


def require_signature(function: Callable[..., Any], what: str, names: list[str], args: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*names, **args)
    except TypeError as error:
        listed = ", ".join([*names, *(f"{name}={value!r}" for name, value in args.items())])
        raise InputError(f"{what} must take the arguments ({listed}): {error}.") from None
    except ValueError:  # a built-in with no signature
        return


def described(error: Exception) -> str:
    """An error in a user's code on one line, with the last place in that code."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f for f in frames if not any(part in f.filename for part in ("site-packages", "<", str(Path(__file__).parent)))
    ]
    where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {(str(error).strip() or 'no message').splitlines()[0]}{where}"


def shape_of(value: Any) -> str:
    """For a message about what a plug-in returned."""
    return f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
