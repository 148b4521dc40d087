"""The one limit on updates per env step."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class RateLimit:
    """The balance is D = (steps − min_size) × ratio − updates.

    Workers go on while D ≤ slack, and the learner while an update leaves D ≥ 0. As the slack is at least one
    update, one of the two can always go on, however far a long episode overshoots.
    """

    ratio: float | None  # None: no limit
    min_size: int
    slack: float = 1.0  # updates
    offset: float = 0.0  # carries the balance over from an earlier limit

    @property
    def first_update(self) -> float:
        """The steps at which a run's first update is due."""
        return self.min_size + (1 / self.ratio if self.ratio else 0)

    def balance(self, steps: int, updates: int) -> float:
        return (steps - self.min_size) * (self.ratio or 0.0) - updates + self.offset

    def after(self, earlier: RateLimit, steps: int, updates: int) -> RateLimit:
        """Return this limit with the `earlier` one's balance carried over, so that it applies only to new steps."""
        if not updates:
            return self
        limit = replace(self, min_size=min(self.min_size, earlier.min_size, steps), offset=0.0)
        if (limit.ratio, limit.min_size) == (earlier.ratio, earlier.min_size):
            return replace(limit, offset=earlier.offset)
        owed = earlier.balance(steps, updates) if earlier.ratio else 0.0
        return replace(limit, offset=owed - limit.balance(steps, updates))

    def may_collect(self, steps: int, updates: int) -> bool:
        return self.ratio is None or self.balance(steps, updates) <= max(self.slack, 1.0)

    def updates_allowed(self, steps: int, updates: int) -> float:
        if steps < self.min_size:
            return 0
        return math.inf if self.ratio is None else max(math.floor(self.balance(steps, updates) + 1e-9), 0)
