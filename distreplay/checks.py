"""Range checks for settings. A message starts with the field's name, so that a config can add its place."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real

from distreplay.errors import InputError


def number(
    name: str,
    value: object,
    *,
    above: float = -math.inf,
    least: float = -math.inf,
    most: float = math.inf,
    below: float = math.inf,
    optional: bool = False,
) -> None:
    """Raise InputError unless `value` is a finite number within the bounds, or is None and `optional`."""
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    found = float(value)
    if found <= above:
        raise InputError(f"{name} must be above {above:g}, not {found:g}.")
    if found < least:
        raise InputError(f"{name} must be at least {least:g}, not {found:g}.")
    if found > most:
        raise InputError(f"{name} must be at most {most:g}, not {found:g}.")
    if found >= below:
        raise InputError(f"{name} must be below {below:g}, not {found:g}.")


def whole(name: str, *values: object, least: int = 1) -> None:
    """Raise InputError unless each value is a whole number of at least `least`."""
    for value in values:
        if type(value) is int and least <= value < 2**63:  # the usual case, on hot paths
            continue
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise InputError(f"{name} must be a whole number, not {value!r}.")
        number(name, value, least=least)


def one_of(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean x?" for the choice closest to `word`, or "" if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""
