"""`${env:NAME}` in a config's text: reading the environment variable, and keeping its value out of error messages.

A config keeps the text as it was written. Only the process that calls the user's code reads the variable.
"""

import contextlib
import json
import os
import re
import socket
import traceback
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from distreplay.core.errors import InputError, RunError

OPENING = "${env:"
SHORTEST_HIDDEN = 4  # a shorter value cannot be told from the rest of a message
SHORTEST_WITHIN_WORDS = 8  # a shorter one is hidden only where it is a whole word
_REFERENCE = re.compile(r"(?P<escaped>\$\$\{env:)|\$\{env:(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)\})?")

_references: dict[str, str] = {}  # for each spelling of a value that this process has read, its `${env:NAME}`


def is_well_formed(text: str) -> bool:
    """Whether each `${env:` in the text is escaped, or is followed by a variable's name and a closing brace."""
    return all(found["escaped"] or found["name"] for found in _REFERENCE.finditer(text))


def with_variables(value: Any, setting: str) -> Any:
    """Return a copy of a config's value with each `${env:NAME}` read, at any depth. `$${env:` becomes `${env:`.

    Raises InputError, naming `setting`, for a variable that is not set.
    """
    if isinstance(value, Mapping):
        return {key: with_variables(part, f"{setting}.{key}") for key, part in value.items()}
    if isinstance(value, list):
        return [with_variables(part, f"{setting}.{index}") for index, part in enumerate(value)]
    if isinstance(value, str):
        return _REFERENCE.sub(lambda found: _read(found["name"], setting) if found["name"] else OPENING, value)
    return value


def without_values(text: str) -> str:
    """Put `${env:NAME}` in the place of each value that this process has read from a variable."""
    if not _references:
        return text
    patterns = [
        re.escape(spelling) if len(spelling) >= SHORTEST_WITHIN_WORDS else rf"(?<!\w){re.escape(spelling)}(?!\w)"
        for spelling in sorted(_references, key=len, reverse=True)
    ]
    # References are matched too, so that a second pass changes nothing.
    pattern = "|".join([r"\$\{env:\w+\}", *patterns])
    return re.sub(pattern, lambda found: _references.get(found[0], found[0]), text)


def safe_to_show(error: Exception) -> Exception | None:
    """If the error or one of its causes quotes a variable's value, return an error to raise in its place, from None."""
    messages = "".join(traceback.format_exception(error, limit=0))
    if without_values(messages) == messages:
        return None
    if isinstance(error, InputError | RunError):
        return type(error)(without_values(str(error)))
    trace = "".join(traceback.format_exception(error))
    return RunError(without_values(f"{type(error).__name__}: {error}\n\n{trace}"))


@contextlib.contextmanager
def values_hidden() -> Iterator[None]:
    """Let no error out that quotes a variable's value."""
    try:
        yield
    except Exception as error:
        if replacement := safe_to_show(error):
            raise replacement from None
        raise


def _read(name: str, setting: str) -> str:
    reference = f"{OPENING}{name}}}"
    if name not in os.environ:
        raise InputError(
            f"{setting} uses {reference}, but the environment variable {name} is not set on {socket.gethostname()}. "
            "Set it. On a cluster, set it on every node before Ray starts there."
        )
    value = os.environ[name]
    for spelling in _spellings(value):
        if len(spelling) >= SHORTEST_HIDDEN:
            _references[spelling] = reference
    return value


def _spellings(value: str) -> set[str]:
    """The forms in which a message may quote a value: as it is, line by line, in a repr, in JSON or in a URL."""
    data = os.fsencode(value)
    escaped = (repr(value)[1:-1], repr(f'{value}"')[1:-2], repr(data)[2:-1], json.dumps(value)[1:-1])
    lines = (line.strip() for line in value.splitlines())
    return {value, *lines, *escaped, quote(data), quote(data, safe=""), quote_plus(data)}
