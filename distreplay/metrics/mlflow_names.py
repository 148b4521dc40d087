"""The names of curves in MLflow, which takes only a short relative path of some characters."""

import hashlib
import re
from collections.abc import Iterable

MAX_LENGTH = 250
_DIGEST_LENGTH = 8


class MlflowNames:
    """Gives each curve a name of its own, as near to the user's as MLflow allows.

    `info/a[0]` becomes `info/a_0_`, and `info//odom/speed` becomes `info/odom/speed`. A name that is then too long or
    taken ends in a digest of the original. Of the `known` curves, those that need the least change choose first.
    """

    def __init__(self, known: Iterable[str]) -> None:
        self._names: dict[str, str] = {}
        for curve in sorted(
            known, key=lambda curve: (_as_path(curve) != _escaped(curve), _as_path(curve) != curve, curve)
        ):
            self.of(curve)

    def of(self, curve: str) -> str:
        if curve not in self._names:
            name = _as_path(curve)
            if len(name) > MAX_LENGTH or name in self._names.values():
                digest = hashlib.sha256(curve.encode()).hexdigest()[:_DIGEST_LENGTH]
                name = f"{name[: MAX_LENGTH - _DIGEST_LENGTH - 1]}-{digest}"
            self._names[curve] = name
        return self._names[curve]


def _escaped(curve: str) -> str:
    return re.sub(r"[^\w./ -]", "_", curve)


def _as_path(curve: str) -> str:
    parts = [part.replace(".", "_") if part in (".", "..") else part for part in _escaped(curve).split("/") if part]
    if len(parts) < 2 and "/" in curve:  # `info/` stays in the group `info`
        parts.append("_")
    return re.sub(r"^\.\.", "__", "/".join(parts)) or "_"
