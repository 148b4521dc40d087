"""`env.schedule` as a config gives it: for each attribute of the env, a ramp over the run's env steps or one level.

level: {start: 0, end: 1, steps: 50_000}
cfg.push.range: {start: [0, 0], end: [-1, 1]}
friction: 0.8
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.schedule import MAX_STEPS, Schedule
from distreplay.core.validation import number, one_of, suggestion, whole

RAMP_KEYS = ("start", "end", "steps", "shape")


@dataclass(frozen=True, eq=False)
class Ramp:
    """The way from `start` to `end`. They are integers only if the config writes every one of their numbers so."""

    start: np.ndarray
    end: np.ndarray
    steps: int | None
    shape: Any

    @classmethod
    def of(cls, name: str, entry: Any) -> "Ramp":
        """Check and read an entry of `env.schedule`."""
        key = f"schedule.{name}"
        if not isinstance(entry, Mapping):
            level = _numbers(key, entry)
            return cls(level, level, 1, "linear")
        for part in entry:
            if part not in RAMP_KEYS:
                advice = suggestion(part, RAMP_KEYS) or " It takes start, end, steps and shape."
                raise InputError(f"{key}.{part} is not a setting of a schedule.{advice}")
        for part in ("start", "end"):
            if part not in entry:
                raise InputError(f"{key}.{part} is missing. Give a number, or a list of numbers.")
        start = _numbers(f"{key}.start", entry["start"])
        end = _numbers(f"{key}.end", entry["end"])
        if start.shape != end.shape:
            raise InputError(f"{key} goes from {entry['start']} to {entry['end']}. Give both as many numbers.")
        steps = entry.get("steps")
        if isinstance(steps, float) and steps.is_integer():
            steps = int(steps)
        whole(f"{key}.steps", steps, most=MAX_STEPS, optional=True)
        shape = entry.get("shape", "linear")
        one_of(f"{key}.shape", shape, "linear", "cosine", "exponential")
        if shape == "exponential" and (np.sign(start) * np.sign(end) <= 0).any():
            raise InputError(f"{key} is exponential, so it can neither touch nor cross 0. Choose another shape.")
        dtype = np.result_type(start, end)
        return cls(start.astype(dtype), end.astype(dtype), steps, shape)

    @property
    def moves(self) -> bool:
        return not np.array_equal(self.start, self.end)

    def at(self, step: int, built: np.ndarray | None) -> np.ndarray:
        """The level at a step, for an attribute that was `built` with those numbers.

        A count stays whole: that is an attribute of integers, with integers at both ends. A ramp within -1..1 is no
        count, as many envs write a share as `level = 0`.
        """
        level = self._between(step)
        holds_integers = built is not None and built.dtype.kind in "iu"
        is_share = self.moves and max(abs(self.start).max(), abs(self.end).max()) <= 1
        if holds_integers and self.start.dtype.kind == "i" and not is_share:
            return np.asarray(np.rint(level), np.int64)
        return np.asarray(level, np.float64)

    def _between(self, step: int) -> np.ndarray:
        if step <= 0:
            return self.start
        is_exponential = self.shape == "exponential"
        done = Schedule(start=0, end=1, steps=self.steps, shape="linear" if is_exponential else self.shape).at(step)
        if done == 1:
            return self.end
        if is_exponential:
            return self.start * (self.end / self.start) ** done
        return self.start + (self.end - self.start) * done


def by_name(schedule: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the entries under their dotted names, however they are nested. A later one is laid over an earlier one.

    So the override `env.schedule.cfg.mass.end=2` changes the entry that a file calls `cfg.mass`.
    """
    entries: dict[str, Any] = {}
    for key, entry in schedule.items():
        name = f"{prefix}{key}"
        found = by_name(entry, f"{name}.") if _has_names(entry) else {name: entry}
        for name, new in found.items():
            old = entries.get(name)
            entries[name] = {**old, **new} if isinstance(old, Mapping) and isinstance(new, Mapping) else new
    return entries


def ramps_of(schedule: Mapping[str, Any] | None) -> dict[str, Ramp]:
    return {name: Ramp.of(name, entry) for name, entry in (schedule or {}).items()}


def last_levels(schedule: Mapping[str, Any] | None) -> dict[str, Any]:
    """The schedule that holds each attribute where this one leaves it."""
    return {name: ramp.end.tolist() for name, ramp in ramps_of(schedule).items()}


def with_lengths(schedule: Mapping[str, Any], earlier: Mapping[str, Any] | None, budget: int) -> dict[str, Any]:
    """Give each ramp that has no `steps` those that it has in `earlier`, or else the budget."""
    fixed = dict(schedule)
    for name, entry in schedule.items():
        if isinstance(entry, Mapping) and entry.get("steps") is None:
            before = (earlier or {}).get(name)
            steps = before.get("steps") if isinstance(before, Mapping) else None
            fixed[name] = {**entry, "steps": steps or min(budget, MAX_STEPS)}
    return fixed


def _has_names(entry: Any) -> bool:
    """Whether it holds further parts of names, and is no ramp."""
    if not isinstance(entry, Mapping) or not entry:
        return False
    return not any(key in RAMP_KEYS and not isinstance(part, Mapping) for key, part in entry.items())


def _numbers(key: str, given: Any) -> np.ndarray:
    values = np.array(given, object)
    if not values.size:
        raise InputError(f"{key} is empty. Give a number, or a list of numbers.")
    for value in values.flat:
        number(key, value, least=-1e18, most=1e18)
    return np.array(given)
