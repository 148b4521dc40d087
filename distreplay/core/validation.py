"""Range checks for settings. A message starts with the field's name, so that a config can add its place."""

import difflib
import math
import sys
from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real

from distreplay.core.errors import InputError

LARGEST = sys.float_info.max  # a whole number beyond this overflows in any arithmetic with floats


def number(
    name: str,
    value: object,
    *,
    above: float = -math.inf,
    least: float = -LARGEST,
    most: float = LARGEST,
    below: float = math.inf,
    optional: bool = False,
) -> None:
    """Raise InputError unless `value` is a finite number within the bounds, or is None and `optional`."""
    if optional and value is None:
        return
    found = int(value) if isinstance(value, Integral) else float(value) if isinstance(value, Real) else math.nan
    if isinstance(value, bool) or not abs(found) < math.inf:
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    for broken, rule, bound in (
        (found <= above, "above", above),
        (found < least, "at least", least),
        (found > most, "at most", most),
        (found >= below, "below", below),
    ):
        if broken:
            raise InputError(f"{name} must be {rule} {format_number(bound)}, not {format_number(found)}.")


def whole(name: str, *values: object, least: int = 1, most: float = LARGEST, optional: bool = False) -> None:
    """Raise InputError unless each value is a whole number from `least` to `most`, or is None and `optional`."""
    for value in values:
        if (type(value) is int and least <= value <= most) or (optional and value is None):
            continue
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise InputError(f"{name} must be a whole number, not {value!r}.")
        number(name, value, least=least, most=most)


def format_number(value: float) -> str:
    """Format a number for a message: `0.25`, `1,048,576`, or beyond 64 bits `1e+30`."""
    if not isinstance(value, int):
        return f"{value:g}"
    return f"{value:,}" if abs(value) <= 2**64 else f"{Decimal(f'{Decimal(value):.6g}').normalize():e}"


def one_of(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean x?" for the choice closest to `word`, or "" if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""
