"""Taking back a draw that was refused halfway, so that it leaves a shard as it was."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distreplay.replay.storage.counts import Counts
from distreplay.replay.storage.priority import Priority, WindowTree
from distreplay.replay.storage.store import Store


class _BeforeDraw(NamedTuple):
    """What a draw changes in a shard, as it was before the draw."""

    attempt: int
    version: tuple[int, int]  # rows written and priorities updated
    rng: Mapping[str, Any]
    drawn: int
    age_sum: int
    windows: list[dict[int, WindowTree]]  # of each priority


class Undoer:
    """Remembers the random state, the counts and the window trees from before the latest attempt at a draw."""

    def __init__(self, store: Store, rng: np.random.Generator, counts: Counts) -> None:
        self._store = store
        self._rng = rng
        self._counts = counts
        self._before: _BeforeDraw | None = None

    def remember(self, attempt: int) -> None:
        """Note the state, if this is the attempt's first call. Attempt 0 cannot be undone, and ends any other."""
        if not attempt:
            self._before = None
        elif self._before is None or self._before.attempt != attempt:
            windows = [priority.windows.copy() for priority in self._priorities()]
            counts = self._counts
            self._before = _BeforeDraw(
                attempt, self._version(), self._rng.bit_generator.state, counts.drawn, counts.age_sum, windows
            )

    def forget(self) -> None:
        self._before = None

    def undo(self, attempt: int) -> None:
        before = self._before
        self._before = None
        if before is None or before.attempt != attempt or before.version != self._version():
            return
        self._rng.bit_generator.state = before.rng
        self._counts.drawn = before.drawn
        self._counts.age_sum = before.age_sum
        for priority, windows in zip(self._priorities(), before.windows, strict=True):
            priority.windows = windows

    def _priorities(self) -> list[Priority]:
        return [priority for pool in self._store.pools for priority in pool.priorities.values()]

    def _version(self) -> tuple[int, int]:
        return self._store.head, self._counts.updates
