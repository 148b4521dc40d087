"""Finding a user's code by its import path, and the files beside it."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from distreplay.core.errors import InputError
from distreplay.core.left_out import ModuleLeftOut, explain_left_out_modules
from distreplay.core.variables import values_hidden, with_variables, without_values

_folders: list[Path] = []  # the current run's code folder, if it has one
_earlier: set[Path] = set()  # the code folders of all this process's runs


@dataclass(frozen=True, kw_only=True)
class Plugin:
    name: str  # module:name
    args: dict[str, Any] = field(default_factory=dict)  # its keyword arguments


@dataclass(eq=False)
class NamedFunction:
    """The function that a `setting` names, with its `args`. It is pickled by name, and imported at its first call."""

    plugin: Plugin
    setting: str
    arguments: list[str]  # that it must take by position
    _function: Callable[..., Any] | None = None

    def load(self) -> Callable[..., Any]:
        if self._function is None:
            function = import_path(self.plugin.name, self.setting)
            require_signature(function, f"{self.setting} {self.plugin.name}", self.arguments, self.plugin.args)
            self._function = partial(function, **as_arguments(self.plugin.args, f"{self.setting}.args"))
        return self._function

    def __call__(self, *values: Any) -> Any:
        return self.load()(*values)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_function": None}


def look_in(folder: Path | None) -> None:
    """Search `folder` for the user's modules and files before the working folder. A missing folder is ignored."""
    explain_left_out_modules()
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
    place = next((i for i, entry in enumerate(sys.path) if entry in later), len(sys.path))
    sys.path[place:] = [str(folder), *(entry for entry in sys.path[place:] if entry != str(folder))]
    _earlier.add(folder)


def has_module(folder: Path, name: str) -> bool:
    if not name.isidentifier() or name == "distreplay":
        return False
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))


def searched() -> str:
    return " or ".join(dict.fromkeys(map(str, (*_folders, Path.cwd()))))


def own_file(value: Any, folder: Path | None = None) -> Path | None:
    """Find the file that a value such as `arm.xml` names, in `folder` or else in the run's and the working folder."""
    if not isinstance(value, str) or os.path.isabs(value) or not os.path.splitext(value)[1]:
        return None
    found = (base / value for base in ([folder] if folder else [*_folders, Path.cwd()]))
    return next(filter(os.path.isfile, found), None)


def as_arguments(written: Mapping[str, Any], setting: str) -> dict[str, Any]:
    """Return the arguments under `setting` as the user's code gets them: variables read, and files' paths absolute."""
    arguments = with_variables(written, setting)
    return {name: str(file) if (file := own_file(value)) else value for name, value in arguments.items()}


def import_module(name: str) -> ModuleType:
    """Import a module, searching the working folder too, which a console script does not do by itself."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if name not in sys.modules:
        importlib.invalidate_caches()  # a notebook may have written the file just now
    return importlib.import_module(name)


def require_extra(module: str, extra: str, what: str) -> None:
    """Raise InputError, with the command that installs `extra`, if `module` is not installed."""
    if find_spec(module) is None:
        raise InputError(f'{what} needs the {extra} extra. Run `pip install ".[{extra}]"` in the distreplay clone.')


def is_import_path(text: Any) -> bool:
    module, _, name = text.partition(":") if isinstance(text, str) else ("", "", "")
    return name.isidentifier() and all(part.isidentifier() for part in module.split("."))


def import_path(path: str, what: str) -> Callable[..., Any]:
    """Import the function or class that `module:name` names. `what` is the setting to name in an error."""
    if not is_import_path(path):
        raise InputError(f"{what} must be written module:name, not {path!r}.")
    module, _, name = path.partition(":")
    try:
        found = getattr(import_module(module), name, None)
    except ModuleLeftOut as error:
        raise InputError(f"{what} {path} cannot be imported: {error}") from None
    except ModuleNotFoundError as error:
        raise InputError(
            f"{what} {path} was not found: there is no module {error.name}, installed or in {searched()}."
        ) from None
    except Exception as error:
        raise InputError(f"{what} {path} cannot be imported: {described(error)}") from None
    if not callable(found):
        raise InputError(f"{what} {path} was not found: {module} has no function or class {name}.")
    return found


def call_path(path: str, what: str, given: Mapping[str, Any], args: Mapping[str, Any], args_key: str = "") -> Any:
    """Import `module:name` and call it with the values of `given` in order, then the user's keyword `args`.

    For errors, `what` is the setting that holds the path, and `args_key` that of the arguments if it is not its `args`.
    """
    make = import_path(path, what)
    require_signature(make, f"{what} {path}", list(given), args)
    arguments = as_arguments(args, args_key or f"{what.removesuffix('.name')}.args")
    with values_hidden():
        return make(*given.values(), **arguments)


def require_signature(function: Callable[..., Any], what: str, names: list[str], args: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*names, **args)
    except TypeError as error:
        listed = ", ".join([*names, *(f"{name}={value!r}" for name, value in args.items())])
        raise InputError(f"{what} must take the arguments ({listed}): {error}.") from None
    except ValueError:  # a built-in with no signature
        return


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or the name of its type if it has no message."""
    return without_values(str(error)).strip().partition("\n")[0] or type(error).__name__


def described(error: Exception) -> str:
    """Describe an error on one line: its type, its message, and the last place in the user's code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    others = "site-packages", "<", str(Path(__file__).parents[1])
    own = [frame for frame in frames if not any(part in frame.filename for part in others)]
    where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


def shape_of(value: Any) -> str:
    """Describe a value by its shape, or else by its type, for a message about what a plug-in returned."""
    return f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
