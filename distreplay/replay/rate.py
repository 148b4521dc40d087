"""The one limit on updates per env step."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class RateLimit:
    """The balance is D = (steps − min_size) × ratio − updates.

    Workers go on while D ≤ slack, and the learner while an update leaves D ≥ 0. As the slack is at least one
    update, one of the two can always go on, however far a long episode overshoots.
    """

    ratio: float | None  # None: no limit
    min_size: int
    slack: float = 1.0  # updates

    def balance(self, steps: int, updates: int) -> float:
        return (steps - self.min_size) * (self.ratio or 0.0) - updates

    def may_collect(self, steps: int, updates: int) -> bool:
        return self.ratio is None or self.balance(steps, updates) <= max(self.slack, 1.0)

    def updates_allowed(self, steps: int, updates: int) -> float:
        if steps < self.min_size:
            return 0
        return math.inf if self.ratio is None else max(math.floor(self.balance(steps, updates) + 1e-9), 0)
