"""Getting a shard's state out of it, while it goes on changing, and back into an empty one."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from distreplay.replay.storage.block import Block, join
from distreplay.replay.storage.counts import Counts
from distreplay.replay.storage.repeats import Repeats
from distreplay.replay.storage.store import Store
from distreplay.replay.storage.unsaved import OpenSaves, Save, SaveRequest, UnsavedRows

COPIED_BYTES = 2**26  # of each block of `all_rows`


class Saver:
    """A shard's state is its rows, their priorities, and a *snapshot*: all the rest, as JSON values."""

    def __init__(
        self,
        *,
        store: Store,
        saves: OpenSaves,
        repeats: Repeats,
        counts: Counts,
        rng: np.random.Generator,
        incarnation: int,
    ) -> None:
        self._store = store
        self._saves = saves
        self._repeats = repeats
        self._counts = counts
        self._rng = rng
        self._incarnation = incarnation
        self._copies = 0  # of the steps added, those that a run of format 2 had given to another shard too

    def snapshot(self) -> dict[str, Any]:
        store = self._store
        return {
            "tail": store.tail,
            "head": store.head,
            "size": store.size,
            "evicted": store.evicted,
            "set_aside": store.aside.steps,
            "aside": sorted(store.aside.episodes),
            "interventions": store.interventions,
            "incarnation": self._incarnation,
            "has_pieces": store.has_pieces,
            "reach": store.max_window,
            "counts": asdict(self._counts),
            "rng": self._rng.bit_generator.state,
            **self._repeats.state(),
            "copies": self._copies,
        }

    def read(self, start: int, stop: int, max_bytes: int) -> Block | None:
        if start < self._store.tail:
            return None
        return join([self._store.read(start, stop, max_bytes)])

    def all_rows(self) -> list[Block]:
        """Return every row that is held. The blocks may be views of the store."""
        unsaved = UnsavedRows(SaveRequest(0, COPIED_BYTES), self._store.tail, self._store.head)
        blocks = []
        while not unsaved.done:
            blocks.append(unsaved.take(self._store))
        return blocks

    def begin(
        self, request: SaveRequest, start: int, stop: int | None, priorities: bool
    ) -> tuple[dict[str, Any], Block | None]:
        store = self._store
        names = list(store.layout.spec.priorities) if priorities else []
        save = Save(request, store, max(start, store.tail), store.head if stop is None else stop, names)
        self._saves.add(request.id, save)
        snapshot = self.snapshot()
        if priorities:
            snapshot["priorities"] = names
        return snapshot, save.next_rows()

    def next_rows(self, save_id: int) -> Block | None:
        save = self._saves.by_id.get(save_id)
        return save.next_rows() if save else None

    def next_priorities(self, save_id: int, name: str) -> np.ndarray | None:
        save = self._saves.by_id.get(save_id)
        return save.next_priorities(name) if save else None

    def end(self, save_id: int) -> None:
        self._saves.by_id.pop(save_id, None)

    def load_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        """Take over whichever entries are given, once the store has its rows."""
        store = self._store
        store.added = store.size + snapshot.get("evicted", 0)
        store.set_aside(snapshot.get("aside", ()))
        counts = snapshot.get("counts", {})
        for name in asdict(self._counts):
            setattr(self._counts, name, counts.get(name, 0))
        self._repeats.load_state(snapshot)
        self._copies = snapshot.get("copies", 0)
        if snapshot.get("rng"):
            self._rng.bit_generator.state = snapshot["rng"]
