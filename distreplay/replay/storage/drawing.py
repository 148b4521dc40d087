"""Drawing from one shard's store: transitions, windows, sequences and whole episodes."""

from typing import NamedTuple

import numpy as np

from distreplay.core.errors import InputError
from distreplay.replay.options import Hindsight
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.counts import Counts
from distreplay.replay.storage.layout import AHEAD, STEP
from distreplay.replay.storage.mirror import Device, Mirror
from distreplay.replay.storage.pool import Pool, PoolTotals
from distreplay.replay.storage.priority import SEQUENCE, WHOLE
from distreplay.replay.storage.reader import Reader
from distreplay.replay.storage.relabel import Relabelled, Relabeller
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.store import Store, as_words

NOTHING = PoolTotals()

Candidates = tuple[Columns, PoolTotals]  # some episodes of one pool, and that pool's totals


class DrawRequest(NamedTuple):
    by: str | None = None  # a priority's name; None: uniformly
    length: int = 0  # of a window; 0: n-step transitions
    ends_only: bool = False
    max_reward: float = np.inf  # for transitions: each step's reward is clipped to ± this before it is summed
    sequences: bool = False  # the spec's sequences, and not windows; `length` is then all their steps
    on_device: bool = False  # a shard with a mirror gathers the observations there, as tensors of the stored dtype

    @property
    def unit(self) -> int:
        """What is drawn, as `Priority.tree` names it."""
        return SEQUENCE if self.sequences else self.length or 1


class Totals(NamedTuple):
    """What a shard can give to each share of a batch."""

    own: PoolTotals = NOTHING
    demos: PoolTotals = NOTHING  # a dataset's steps in the demonstrations' store, and a person's in the others

    @property
    def mass(self) -> float:
        return self.own.mass + self.demos.mass

    @property
    def size(self) -> int:
        return self.own.size + self.demos.size


class Drawer:
    """Picks slots of a store, relabels their goals, and reads them as the columns of a batch."""

    def __init__(
        self, store: Store, hindsight: Hindsight | None, rng: np.random.Generator, counts: Counts, device: Device | None
    ) -> None:
        self._store = store
        self._spec = store.layout.spec
        self._hindsight = hindsight
        self._rng = rng
        self._counts = counts
        self._reader = Reader(store.layout, hindsight)
        self.mirror = Mirror(store, hindsight, device) if device else None
        self._mirror_reader = Reader(store.layout, hindsight, self.mirror.fields) if self.mirror else self._reader
        self._relabeller = Relabeller(store.layout, hindsight, store.frames) if hindsight else None

    def totals(self, request: DrawRequest) -> Totals:
        store = self._store
        length = request.unit
        if length > store.max_window:
            raise InputError(
                f"Episodes were cut into pieces for windows of up to {store.max_window} steps, not {length}. "
                f"Make the buffer with window={length}."
            )
        main = store.main.totals(request.by, length)
        if not store.capacity:
            return Totals(NOTHING, main)
        return Totals(main, store.person.totals(request.by, length) if store.person else NOTHING)

    def draw(self, request: DrawRequest, count: int, demos: int) -> tuple[Columns | None, Totals]:
        store = self._store
        totals = self.totals(request)
        if not (count or demos) or (count and not totals.own.mass) or (demos and not totals.demos.mass):
            return None, totals
        if demos:
            slots, probability = self._slots_with_demos(request, count, demos)
        else:
            slots, probability = store.draw(store.main, request.by, request.unit, count, self._rng)
        reader = self._mirror_reader if request.on_device else self._reader
        if request.sequences:
            columns = self._sequences(reader, slots)
        elif request.length:
            columns = self._windows(reader, slots, request.length, request.ends_only)
        else:
            relabelled = self._relabel(slots, self._spec.n_step)
            columns = reader.steps(store.words, slots, relabelled, request.max_reward, store.to_go)
            columns["key"] = self._drawn_keys(slots)
            if store.running is not None:
                columns["extra/running_return"] = store.running[slots]
            store.add_frames(columns)
        if request.on_device and self.mirror:
            self.mirror.gather(columns, padded=request.length > 0)
        columns["probability"] = probability
        return columns, totals

    def candidates(self, by: str | None, count: int) -> list[Candidates | None]:
        if self._store.has_pieces:
            raise InputError("Episodes were cut into pieces. Make the buffer with whole_episodes=True.")
        return [self._distinct_episodes(pool, by, count) if pool else None for pool in self._pools]

    def episodes(self, keys: np.ndarray, length: int) -> Columns | None:
        slots, gone, _ = self._store.slots(keys.copy())
        return None if gone else self._windows(self._reader, slots, length, False)

    def get(self, keys: np.ndarray) -> Columns:
        store = self._store
        slots = store.slots(keys.copy())[0]
        bad = (slots < 0) | ~store.is_drawable(slots)
        if bad.any():
            raise InputError(f"Key {keys[bad][0]} names no step that the buffer holds: it may have been evicted.")
        columns = store.add_frames(self._reader.steps(store.words, slots, to_go=store.to_go))
        for name in self._spec.priorities:
            columns[f"priority/{name}"] = store.priorities[name].values[slots]
        by = self._spec.priority_name()
        weights = np.ones(len(slots))
        if by:
            weights = np.sum([pool.priorities[by].tree(1).leaves[slots] for pool in store.pools], 0)
        demos = self._pools[1]
        is_demo = demos.drawable[slots] if demos else np.zeros(len(slots), bool)
        return {**columns, "key": keys.copy(), "probability": weights, "demo": is_demo}

    def own_rewards(self, rows: np.ndarray) -> np.ndarray:
        assert self._hindsight
        relabeller = Relabeller(self._store.layout.inline, self._hindsight)
        return relabeller.own_rewards(as_words(rows.copy()), np.arange(len(rows) - 1))

    def some_priorities(self, count: int) -> np.ndarray:
        store = self._store
        held = store.head - store.tail
        slots = np.linspace(store.tail, store.head - 1, min(count, held)).astype(np.int64) % len(store.rows)
        return store.priorities[MAIN].values[slots[store.is_drawable(slots)]]

    @property
    def _pools(self) -> tuple[Pool | None, Pool | None]:
        """The pools that fill a batch's own share, and the demonstrations'."""
        store = self._store
        return (store.main, store.person) if store.capacity else (None, store.main)

    def _slots_with_demos(self, request: DrawRequest, own: int, demos: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw that many slots for each share. Returns them with their probabilities."""
        drawn = [
            self._store.draw(pool, request.by, request.unit, count, self._rng)
            for pool, count in zip(self._pools, (own, demos), strict=True)
            if pool and count
        ]
        slots, probabilities = zip(*drawn, strict=True)
        return np.concatenate(slots), np.concatenate(probabilities)

    def _distinct_episodes(self, pool: Pool, by: str | None, count: int) -> Candidates:
        totals = pool.totals(by, WHOLE)
        tree = pool.priorities[by].tree(WHOLE)
        slots, sort_keys = tree.draw_distinct(min(count, totals.size), self._rng)
        entries = {
            "sort_key": sort_keys,
            "key": self._store.keys(slots)[0],
            "length": self._store.words[slots, AHEAD],
            "weight": tree.leaves[slots],
        }
        return entries, totals

    def _relabel(self, slots: np.ndarray, steps: int, trained: np.ndarray | None = None) -> Relabelled | None:
        if self._relabeller is None:
            return None
        return self._relabeller(self._store, slots, self._reader.horizon(steps), self._rng, trained)

    def _windows(self, reader: Reader, slots: np.ndarray, length: int, ends_only: bool) -> Columns:
        store = self._store
        relabelled = self._relabel(slots, length)
        columns = reader.sequences(store.words, slots, length, ends_only, relabelled, store.to_go)
        keys = self._drawn_keys(slots)[:, None] + np.arange(length)
        columns["key"] = np.where(columns["unpadded"], keys, -1)
        return store.add_frames(columns)

    def _sequences(self, reader: Reader, slots: np.ndarray) -> Columns:
        """Read the sequences whose trained steps start at `slots`, each with its burn-in."""
        assert self._spec.sequences
        store = self._store
        steps = self._spec.sequence_steps
        burn_in = np.minimum(store.words[slots, STEP], self._spec.sequences.burn_in)
        first = (slots - burn_in) % len(store.words)
        relabelled = self._relabel(first, steps, slots)
        columns = reader.with_burn_in(store.words, first, burn_in, relabelled, store.to_go)
        keys = (self._drawn_keys(slots) - burn_in)[:, None] + np.arange(steps)
        columns["key"] = np.where(columns["trained"], keys, -1)
        return store.add_frames(columns)

    def _drawn_keys(self, slots: np.ndarray) -> np.ndarray:
        keys, ages = self._store.keys(slots)
        self._counts.drawn += len(slots)
        self._counts.age_sum += ages
        return keys
