"""On a cluster's node, explaining the failed import of a module that was ignored, and so not sent."""

import json
import sys
from pathlib import Path

LIST_FILE = Path("_distreplay", "left_out.json")  # in the working folder that Ray sends: a message by module's name


class ModuleLeftOut(ModuleNotFoundError):
    """The module is in the user's folder, but was not sent."""


class _Finder:
    """The last that Python asks for a module. It finds none, and raises for those that were left out."""

    def __init__(self, messages: dict[str, str]) -> None:
        self._messages = messages

    def find_spec(self, name: str, *_: object) -> None:
        for module, message in self._messages.items():
            if f".{module}".endswith(f".{name}"):  # the user's code may have put a subfolder on the path
                raise ModuleLeftOut(message)


def explain_left_out_modules() -> None:
    """If the working folder was sent without some modules, make an import of one say so."""
    if LIST_FILE.is_file() and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder(json.loads(LIST_FILE.read_bytes())))
