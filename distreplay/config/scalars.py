"""Reads unquoted values. PyYAML's own rules (YAML 1.1) would take `1e-4` as text, `010` as 8 and `1:30` as 90."""

import math
import re
from decimal import Decimal
from typing import Any

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null"), None),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys((".inf", "+.inf"), math.inf),
    "-.inf": -math.inf,
    ".nan": math.nan,
}
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_DECIMAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]{{1,3}})?")
_HEX = re.compile("0x[0-9a-fA-F]+")
_LONGEST_NUMBER = 100


def read_scalar(text: str) -> Any:
    """Return the None, bool, int or float that `text` spells, or else the text. `1e6` is an int, `1.0e6` a float."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _HEX.fullmatch(text):
        return int(text, 16)
    # Papers and word processors write U+2212 for a minus.
    digits = text.replace("\u2212", "-")
    if not _DECIMAL.fullmatch(digits):
        return text
    number = Decimal(digits)
    whole = "." not in digits and number == number.to_integral_value()
    if whole and ("e" not in digits.lower() or abs(number) < 2**63):
        return int(number)
    return float(number) if math.isfinite(number) else text
