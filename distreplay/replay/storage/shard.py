"""A shard: one store and the calls that clients make of it. It lives in the client's process, or in an actor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distreplay.core.errors import InputError
from distreplay.replay.options import Hindsight
from distreplay.replay.spec import MAIN, Spec
from distreplay.replay.storage.block import Block, blank, join
from distreplay.replay.storage.helped import segments_to_keep
from distreplay.replay.storage.layout import AHEAD, STEP, Layout
from distreplay.replay.storage.pool import Pool, PoolTotals
from distreplay.replay.storage.priority import SEQUENCE, WHOLE, Priority, WindowTree
from distreplay.replay.storage.reader import Reader
from distreplay.replay.storage.relabel import Relabelled, Relabeller
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.store import Store, as_words, key_prefix
from distreplay.replay.storage.unsaved import Save, SaveRequest, UnsavedRows

PICKLED_BYTES = 2**26  # of one block of a pickled shard
NOTHING = PoolTotals()

Update = tuple[str, np.ndarray, np.ndarray]  # a priority's name, keys, and values with eps added


@dataclass(frozen=True)
class ShardPlan:
    """All that is needed to make an empty shard."""

    spec: Spec
    hindsight: Hindsight | None
    capacity: int | None  # None: it never evicts
    index: int
    incarnation: int  # part of every key; it changes with each restart or load, so that older keys are stale
    seed: int
    disk: Path | None = None  # a folder for the frames


class DrawRequest(NamedTuple):
    by: str | None = None  # a priority's name; None: uniformly
    length: int = 0  # of a window; 0: n-step transitions
    ends_only: bool = False
    max_reward: float = np.inf  # for transitions: each step's reward is clipped to ± this before it is summed
    sequences: bool = False  # the spec's sequences, and not windows; `length` is then all their steps

    @property
    def unit(self) -> int:
        """What is drawn, as `Priority.tree` names it."""
        return SEQUENCE if self.sequences else max(self.length, 1)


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


class PushId(NamedTuple):
    """Identifies a push, so that a shard stores it once however often it is sent."""

    sender: int
    number: int  # counts the sender's pushes to this shard
    floor: int  # all of them below this number were acknowledged


class StepRange(NamedTuple):
    """Which of an outside actor's steps a block holds, by the actor's own count."""

    actor: str
    first: int
    stop: int


class Receipt(NamedTuple):
    """A shard's answer to a push. The push is acknowledged once a receipt's `durable` has reached this one's `head`."""

    head: int  # the position after the newest row
    durable: int  # the journal has the rows before this position. With no journal, it is `head`.
    problem: str | None = None  # why the journal cannot write
    lasting: bool = False  # whether waiting will not mend that


class _BeforeDraw(NamedTuple):
    """What a draw changes in a shard, as it was before the draw."""

    attempt: int
    version: tuple[int, int]  # rows written and priorities updated
    rng: Mapping[str, Any]
    counts: dict[str, int]
    windows: list[dict[int, WindowTree]]  # of each priority


class Shard:
    """Stores rows and draws from them. Calls that name the same `attempt` make up one draw, which `undo` takes back."""

    def __init__(self, plan: ShardPlan) -> None:
        self.plan = plan
        layout = Layout(plan.spec).stored
        self.store = Store(layout, plan.capacity, key_prefix(plan.index, plan.incarnation), plan.disk)
        self._reader = Reader(layout, plan.hindsight)
        self._relabeller = Relabeller(layout, plan.hindsight, self.store.frames) if plan.hindsight else None
        self._rng = np.random.default_rng(plan.seed)
        self._pushes: dict[int, tuple[int, set[int]]] = {}  # by sender: its floor, and the numbers stored above it
        self._outside: dict[str, int] = {}  # by outside actor: where the last of its steps that are here ends
        self._copies = 0  # of the steps added, those that a run of format 2 had given to another shard too
        self._saves: dict[int, Save] = {}  # those under way, by id
        self._counts = dict.fromkeys(("drawn", "age_sum", "updates", "stale_updates", "repeated_pushes"), 0)
        self._before: _BeforeDraw | None = None
        self._durable: int | None = None  # None: there is no journal
        self._problem: tuple[str | None, bool] = None, False

    def push(self, block: Block, push: PushId | None = None) -> Receipt:
        """Store a block, unless this push was stored before."""
        if push is not None and self._has(push):
            self._counts["repeated_pushes"] += 1
            return self.receipt()
        if self.store.person:
            for segment in segments_to_keep(self.store, block):
                self._before_eviction(segment.stop)
                self.store.move_to_head(segment)
        if self._saves:
            self._before_eviction(self.store.tail_after(block))
        self.store.write(block)
        if push is not None:
            self._record(push)
        return self.receipt()

    def push_outside(self, block: Block, steps: StepRange, aside: Collection[int] = ()) -> int:
        """Store an outside actor's block, unless its first step is here. Returns where the actor's steps now end.

        The episodes with the ids `aside` are set aside in the same call, so no draw and no flush comes between.
        """
        if steps.first >= self._outside.get(steps.actor, 0):
            self.push(block)
            self.store.set_aside(aside)
            self._outside[steps.actor] = steps.stop
        return self._outside[steps.actor]

    def set_aside(self, episodes: Collection[int]) -> int:
        """Stop drawing from the episodes with these ids. Returns how many of their steps are held aside."""
        self._before = None  # `undo` would bring back trees that have these steps
        if self.store.set_aside(episodes):
            self._make_journal_write()
        return int(self.store.aside.holds[self.store.slots_of(episodes)].sum())

    def put_back(self, episodes: Collection[int]) -> int:
        """Undo `set_aside`. Returns how many steps of these episodes can be drawn."""
        self._before = None
        if self.store.put_back(episodes):
            self._make_journal_write()
        return int(self.store.is_drawable(self.store.slots_of(episodes)).sum())

    def episodes_aside(self) -> list[int]:
        """Return the ids of the episodes of which steps are held aside."""
        return np.unique(self.store.rows["episode"][self.store.aside.holds]).tolist()

    def outside_steps(self, actor: str) -> tuple[int, int]:
        """Return where an outside actor's steps end, and how many actors the shard knows."""
        return self._outside.get(actor, 0), len(self._outside)

    def receipt(self) -> Receipt:
        head = self.store.head
        return Receipt(head, head if self._durable is None else self._durable, *self._problem)

    def acknowledge(self, durable: int, problem: str | None = None, lasting: bool = False) -> None:
        """Note that a journal has the rows before `durable`. From the first call on, only those are acknowledged."""
        self._durable, self._problem = max(self._durable or 0, durable), (problem, lasting)

    def update(self, updates: Sequence[Update]) -> None:
        for name, keys, values in updates:
            # Arrays that came through Ray are read-only, for which Numba would compile the kernels again.
            if not (keys.flags.writeable and values.flags.writeable):
                keys, values = keys.copy(), values.copy()
            slots, gone, padding = self.store.slots(keys)
            if gone:
                self._counts["stale_updates"] += gone - padding
                slots, values = slots[slots >= 0], values[slots >= 0]
            self._counts["updates"] += len(slots)
            if self._saves:
                for save in self._live_saves():
                    save.before_update(name, slots)
            self.store.update(name, slots, values)

    def max_priorities(self) -> dict[str, float]:
        pools = self.store.pools
        return {name: max(pool.priorities[name].max_value() for pool in pools) for name in self.plan.spec.priorities}

    def totals(self, request: DrawRequest, attempt: int = 0) -> Totals:
        if attempt or self._before:
            self._remember(attempt)
        store, length = self.store, request.unit
        if length > store.max_window:
            raise InputError(
                f"Episodes were cut into pieces for windows of up to {store.max_window} steps, not {length}. "
                f"Make the buffer with window={length}."
            )
        return self._totals(request.by, length)

    def draw(
        self, request: DrawRequest, count: int, updates: Sequence[Update] = (), attempt: int = 0, demos: int = 0
    ) -> tuple[Columns | None, Totals]:
        """Apply updates, then draw `count` rows for a batch's own share, and after them `demos` for the other.

        All are independent, and a row's `probability` is within its pool. Gives None if a share cannot be filled.
        """
        if updates:
            self.update(updates)
        store = self.store
        totals = self.totals(request, attempt)
        if not (count or demos) or (count and not totals.own.mass) or (demos and not totals.demos.mass):
            return None, totals
        if demos:
            slots, probability = self._draw_with_demos(request, count, demos)
        else:
            slots, probability = store.draw(store.main, request.by, request.unit, count, self._rng)
        if request.sequences:
            columns = self._with_burn_in(slots)
        elif request.length:
            columns = self._sequences(slots, request.length, request.ends_only)
        else:
            relabelled = self._relabel(slots, self.plan.spec.n_step)
            columns = self._reader.steps(store.words, slots, relabelled, request.max_reward, store.to_go)
            columns["key"] = self._drawn_keys(slots)
            store.add_frames(columns)
        columns["probability"] = probability
        return columns, totals

    def sample_without_replacement(
        self, by: str | None, count: int, attempt: int = 0
    ) -> list[tuple[Columns, PoolTotals] | None]:
        """Draw up to `count` distinct whole episodes by priority, for a batch's own share and for the other.

        Each comes with its `sort_key`: those with the smallest over all shards are such a draw from the whole buffer.
        """
        self._remember(attempt)
        if self.store.has_pieces:
            raise InputError("Episodes were cut into pieces. Make the buffer with whole_episodes=True.")
        return [self._distinct_episodes(pool, by, count) if pool else None for pool in self._pools]

    def episodes(self, keys: np.ndarray, length: int, attempt: int = 0) -> Columns | None:
        """Read the episodes that start at `keys`, padded to `length`. Returns None if one has been evicted."""
        self._remember(attempt)
        slots, gone, _ = self.store.slots(keys.copy())
        return None if gone else self._sequences(slots, length, False)

    def undo(self, attempt: int) -> None:
        """Restore the random state, counters and window trees from before a draw that was refused.

        It does nothing if another client has drawn, added or updated since, as that would undo its work too.
        """
        before, self._before = self._before, None
        if before and (before.attempt, before.version) == (attempt, self._version()):
            self._rng.bit_generator.state = before.rng
            self._counts.update(before.counts)
            for priority, windows in zip(self._priorities(), before.windows, strict=True):
                priority.windows = windows

    def get(self, keys: np.ndarray) -> Columns:
        """Read transitions under their own goals, with each priority as `priority/<name>`.

        `probability` is a step's weight in its pool, and `demo` says whether that is the demonstrations'.
        """
        slots = self.store.slots(keys.copy())[0]
        bad = (slots < 0) | ~self.store.is_drawable(slots)
        if bad.any():
            raise InputError(f"Key {keys[bad][0]} names no step that the buffer holds: it may have been evicted.")
        columns = self.store.add_frames(self._reader.steps(self.store.words, slots, to_go=self.store.to_go))
        for name in self.plan.spec.priorities:
            columns[f"priority/{name}"] = self.store.priorities[name].values[slots]
        by = self.plan.spec.priority_name()
        weights = np.ones(len(slots))
        if by:
            weights = np.sum([pool.priorities[by].tree(1).leaves[slots] for pool in self.store.pools], 0)
        demos = self._pools[1]
        is_demo = demos.drawable[slots] if demos else np.zeros(len(slots), bool)
        return {**columns, "key": keys.copy(), "probability": weights, "demo": is_demo}

    def keys(self) -> np.ndarray:
        return np.sort(self.store.keys(np.flatnonzero(self.store.is_drawable()))[0])

    def longest(self) -> int:
        """Return the length of the longest window that can be drawn."""
        return int(self.store.words[self.store.is_drawable(), AHEAD].max(initial=0))

    def own_rewards(self, rows: np.ndarray) -> np.ndarray:
        """Compute a packed episode's rewards with this process's copy of the reward function."""
        assert self.plan.hindsight
        relabeller = Relabeller(self.store.layout.inline, self.plan.hindsight)
        return relabeller.own_rewards(as_words(rows.copy()), np.arange(len(rows) - 1))

    def stats(self) -> dict[str, Any]:
        store = self.store
        totals = self.totals(DrawRequest(self.plan.spec.priority_name()))
        return {
            "size": store.size,
            "rows": store.head - store.tail,
            "added": store.added,
            "evicted": store.evicted,
            "set_aside": store.aside.steps,
            "interventions": store.interventions,
            "demonstrations": totals.demos.size,
            "mass": totals.mass,
            "demonstrations_mass": totals.demos.mass,
            "bytes": store.bytes,
            **self._counts,
        }

    def some_priorities(self, count: int) -> np.ndarray:
        """Return the main priority of up to `count` evenly spaced steps."""
        store = self.store
        held = store.head - store.tail
        slots = np.linspace(store.tail, store.head - 1, min(count, held)).astype(np.int64) % len(store.rows)
        return store.priorities[MAIN].values[slots[store.is_drawable(slots)]]

    def snapshot(self) -> dict[str, Any]:
        """Return all of the shard's state but its rows and priorities, as in a manifest."""
        store = self.store
        return {
            "tail": store.tail,
            "head": store.head,
            "size": store.size,
            "evicted": store.evicted,
            "set_aside": store.aside.steps,
            "aside": sorted(store.aside.episodes),
            "interventions": store.interventions,
            "incarnation": self.plan.incarnation,
            "has_pieces": store.has_pieces,
            "reach": store.max_window,
            "counts": dict(self._counts),
            "rng": self._rng.bit_generator.state,
            "pushes": [[sender, floor, sorted(seen)] for sender, (floor, seen) in self._pushes.items()],
            "outside": dict(self._outside),
            "copies": self._copies,
        }

    def read(self, start: int, stop: int, max_bytes: int) -> Block | None:
        """Return a copy of the first rows from position `start` up to `stop`, or None if they have been evicted."""
        return join([self.store.read(start, stop, max_bytes)]) if start >= self.store.tail else None

    def begin_save(
        self, save: SaveRequest, start: int, stop: int | None = None, priorities: bool = False
    ) -> tuple[dict[str, Any], Block | None]:
        """Return a snapshot, and the first of the rows that are held from position `start` up to `stop` or the head.

        The rest of those rows, and with `priorities` those of all rows, can be exported as they are now. The snapshot
        then has the names of the priorities.
        """
        store, names = self.store, list(self.plan.spec.priorities) if priorities else []
        self._live_saves()
        self._saves[save.id] = Save(save, store, max(start, store.tail), store.head if stop is None else stop, names)
        return self.snapshot() | ({"priorities": names} if priorities else {}), self.export(save.id)

    def export(self, save: int) -> Block | None:
        """Return a save's next rows. Returns None if it has none left, or was silent for so long that it was ended."""
        return self._saves[save].next_rows() if save in self._saves else None

    def export_priorities(self, save: int, name: str) -> np.ndarray | None:
        """Return the next values of one priority, as `export` does rows."""
        return self._saves[save].next_priorities(name) if save in self._saves else None

    def end_save(self, save: int) -> None:
        self._saves.pop(save, None)

    def begin_load(self, position: int, rows: int) -> None:
        self.store.start_at(position, rows)

    def load_rows(self, block: Block) -> None:
        self.store.write(block, past_capacity=True)

    def end_load(self, state: Mapping[str, Any]) -> None:
        """Finish a load, and take over whichever counters, pushes and random state of a snapshot are given."""
        self.store.added = self.store.size + state.get("evicted", 0)
        self.store.set_aside(state.get("aside", ()))
        self._counts.update(state.get("counts", {}))
        self._pushes = {source: (floor, set(seen)) for source, floor, seen in state.get("pushes", ())}
        self._outside, self._copies = dict(state.get("outside", {})), state.get("copies", 0)
        if state.get("rng"):
            self._rng.bit_generator.state = state["rng"]

    def __getstate__(self) -> tuple[ShardPlan, dict[str, Any], list[Block]]:
        """Pickle a snapshot, as the store's arrays are views of each other, which a plain copy would take apart."""
        unsaved, blocks = UnsavedRows(SaveRequest(0, PICKLED_BYTES), self.store.tail, self.store.head), []
        while not unsaved.done:
            blocks.append(unsaved.take(self.store))
        return self.plan, self.snapshot(), blocks

    def __setstate__(self, pickled: tuple[ShardPlan, dict[str, Any], list[Block]]) -> None:
        plan, state, blocks = pickled
        Shard.__init__(self, plan)
        self.begin_load(state["tail"], state["head"] - state["tail"])
        for block in blocks:
            self.load_rows(block)
        self.end_load(state)

    def _live_saves(self) -> list[Save]:
        """Forget the saves that are over, and return the others."""
        self._saves = {number: save for number, save in self._saves.items() if not save.over}
        return list(self._saves.values())

    def _before_eviction(self, tail: int) -> None:
        for save in self._live_saves():
            save.before_eviction(tail)

    def _make_journal_write(self) -> None:
        """A journal writes a shard's state only with new rows, and acknowledges by their position. So add a blank."""
        if self._durable is not None:
            self.push(blank(1, self.store.rows.dtype, self.plan.spec.priorities))

    @property
    def _pools(self) -> tuple[Pool | None, Pool | None]:
        """The pools that fill a batch's own share, and the demonstrations'."""
        store = self.store
        return (store.main, store.person) if store.capacity else (None, store.main)

    def _priorities(self) -> list[Priority]:
        return [priority for pool in self.store.pools for priority in pool.priorities.values()]

    def _totals(self, by: str | None, length: int) -> Totals:
        store = self.store
        main = store.main.totals(by, length)
        if not store.capacity:
            return Totals(NOTHING, main)
        return Totals(main, store.person.totals(by, length) if store.person else NOTHING)

    def _draw_with_demos(self, request: DrawRequest, own: int, demos: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw that many slots for each share. Returns them with their probabilities."""
        drawn = [
            self.store.draw(pool, request.by, request.unit, count, self._rng)
            for pool, count in zip(self._pools, (own, demos), strict=True)
            if pool and count
        ]
        slots, probabilities = zip(*drawn, strict=True)
        return np.concatenate(slots), np.concatenate(probabilities)

    def _distinct_episodes(self, pool: Pool, by: str | None, count: int) -> tuple[Columns, PoolTotals]:
        totals = pool.totals(by, WHOLE)
        tree = pool.priorities[by].tree(WHOLE)
        slots, sort_keys = tree.draw_distinct(min(count, totals.size), self._rng)
        entries = {"sort_key": sort_keys, "key": self.store.keys(slots)[0]}
        return {**entries, "length": self.store.words[slots, AHEAD], "weight": tree.leaves[slots]}, totals

    def _version(self) -> tuple[int, int]:
        return self.store.head, self._counts["updates"]

    def _remember(self, attempt: int) -> None:
        """Note the state for `undo` at the first call of an attempt. Attempt 0 cannot be undone."""
        if not attempt:
            self._before = None
        elif self._before is None or self._before.attempt != attempt:
            counts = {"drawn": self._counts["drawn"], "age_sum": self._counts["age_sum"]}
            windows = [priority.windows.copy() for priority in self._priorities()]
            self._before = _BeforeDraw(attempt, self._version(), self._rng.bit_generator.state, counts, windows)

    def _has(self, push: PushId) -> bool:
        floor, seen = self._pushes.get(push.sender, (0, set()))
        return push.number < floor or push.number in seen

    def _record(self, push: PushId) -> None:
        """Note a new push as stored. Pushes that come in order only raise the floor."""
        floor, seen = self._pushes.get(push.sender, (0, set()))
        if push.floor > floor:  # this shard came from a checkpoint that lacks some acknowledged pushes
            floor, seen = push.floor, {number for number in seen if number >= push.floor}
        seen.add(push.number)
        while floor in seen:
            seen.remove(floor)
            floor += 1
        self._pushes[push.sender] = floor, seen

    def _relabel(self, slots: np.ndarray, steps: int, trained: np.ndarray | None = None) -> Relabelled | None:
        if self._relabeller is None:
            return None
        return self._relabeller(self.store, slots, self._reader.horizon(steps), self._rng, trained)

    def _sequences(self, slots: np.ndarray, length: int, ends_only: bool) -> Columns:
        store, relabelled = self.store, self._relabel(slots, length)
        columns = self._reader.sequences(store.words, slots, length, ends_only, relabelled, store.to_go)
        columns["key"] = np.where(columns["mask"], self._drawn_keys(slots)[:, None] + np.arange(length), -1)
        return store.add_frames(columns)

    def _with_burn_in(self, slots: np.ndarray) -> Columns:
        """Read the sequences whose trained steps start at `slots`."""
        store, spec = self.store, self.plan.spec
        assert spec.sequences
        burn_in = np.minimum(store.words[slots, STEP], spec.sequences.burn_in)
        first, steps = (slots - burn_in) % len(store.words), spec.sequence_steps
        columns = self._reader.with_burn_in(
            store.words, first, burn_in, self._relabel(first, steps, slots), store.to_go
        )
        keys = (self._drawn_keys(slots) - burn_in)[:, None] + np.arange(steps)
        columns["key"] = np.where(columns["trained"], keys, -1)
        return store.add_frames(columns)

    def _drawn_keys(self, slots: np.ndarray) -> np.ndarray:
        keys, ages = self.store.keys(slots)
        self._counts["drawn"] += len(slots)
        self._counts["age_sum"] += ages
        return keys
