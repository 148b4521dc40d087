"""The names of a run's checkpoints, and their order."""

import re
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, order=True)
class CheckpointName:
    """`000007` is a full checkpoint, and `recent-000007-000002` the second recent one after it.

    `recent-000007-000000` is its spare, which has the same state and sorts just before it.
    """

    number: int
    recent: int = 0
    full: bool = True

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if re.fullmatch(r"[0-9]+", name):
            return cls(int(name))
        if found := re.fullmatch(r"recent-([0-9]+)-([0-9]+)", name):
            return cls(int(found[1]), int(found[2]), full=False)
        return None

    @property
    def is_opening(self) -> bool:
        """Whether it holds the run as it began, only for the journal to start from."""
        return not self.number and not self.recent

    def __str__(self) -> str:
        return f"{self.number:06d}" if self.full else f"recent-{self.number:06d}-{self.recent:06d}"
