"""What the learner exchanges with the driver. Importing it loads no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from distreplay.core.snapshot import Arrays
from distreplay.replay.routing.prefetch import Starved


@dataclass(frozen=True)
class LearnerState:
    updates: int
    arrays: Arrays  # the agent's state, and torch's random state
    replay: dict[str, Any]  # of its source of batches
    left_out: frozenset[str] = frozenset()  # of the arrays: frozen weights, which the driver's last copy has


@dataclass(frozen=True)
class LearnResult:
    updates: int  # in all
    metrics: dict[str, float]  # means over this call
    waited: float  # seconds spent getting batches
    starved: Starved | None  # why it stopped short, if the replay was the cause
    note: str | None = None  # for the user, on how the update now runs
