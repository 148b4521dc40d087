"""A rate that changes over a run. A setting that is a rate takes one of these in place of a number."""

import math
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, Self, TypeVar

from distreplay.core.errors import InputError
from distreplay.core.validation import number, one_of, whole

MAX_STEPS = 10**12
Section = TypeVar("Section")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    start: float  # the rate at first
    end: float  # the rate after `steps`, and from then on
    steps: int | None = None  # up to 10^12: updates under `agent`, env steps under `workers`; None: the first budget's
    shape: Literal["linear", "cosine", "exponential"] = "linear"  # of the way between them

    def __post_init__(self) -> None:
        whole("steps", self.steps, most=MAX_STEPS, optional=True)
        one_of("shape", self.shape, "linear", "cosine", "exponential")
        for name in ("start", "end"):
            number(name, getattr(self, name), least=0)
            if self.shape == "exponential" and not getattr(self, name):
                raise InputError(f"{name} must be above 0, as an exponential schedule never reaches 0.")

    @property
    def peak(self) -> float:
        return max(self.start, self.end)

    def at(self, step: int) -> float:
        if self.steps is None:
            raise InputError("A schedule outside a run's config needs its steps.")
        done = min(step / self.steps, 1.0)
        if self.shape == "exponential":
            return self.start ** (1 - done) * self.end**done
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start * (1 - done) + self.end * done

    def with_peak(self, peak: float) -> Self:
        """The same course, scaled so that its highest value is `peak`."""
        return replace(self, start=self.start * peak / self.peak, end=self.end * peak / self.peak)


def linear(start: float, final: float, steps: int, now: int) -> float:
    return final if now >= steps else start + (final - start) * now / steps


def check_rate(name: str, value: float | Schedule | None, **bounds: Any) -> None:
    """Check a rate as `checks.number` does. The bounds apply to a schedule's highest value, so it may reach 0."""
    number(name, value.peak if isinstance(value, Schedule) else value, **bounds)


def with_steps(section: Section, earlier: Any, steps: float | None, key: str) -> Section:
    """Give each schedule in a section that has no length the one that it has in `earlier`, or else `steps`."""
    if isinstance(section, Schedule) and section.steps is None:
        if not (steps := getattr(earlier, "steps", None) or steps):
            raise InputError(f"{key}.steps is missing, and learner.updates_per_step is null. Give it in updates.")
        return replace(section, steps=min(math.ceil(steps), MAX_STEPS))
    if not is_dataclass(section) or isinstance(section, type):
        return section
    parts = {item.name: getattr(section, item.name) for item in fields(section)}
    new = {name: with_steps(part, getattr(earlier, name, None), steps, f"{key}.{name}") for name, part in parts.items()}
    changed = {name: part for name, part in new.items() if part is not parts[name]}
    return replace(section, **changed) if changed else section
