"""What a shard counts, for its stats and its snapshots."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counts:
    drawn: int = 0  # rows of batches
    age_sum: int = 0  # over those, the rows that had been written since each
    updates: int = 0  # priorities that were set
    stale_updates: int = 0  # priorities that came after their step had gone
    repeated_pushes: int = 0
