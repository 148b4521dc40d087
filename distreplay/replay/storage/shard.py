"""A shard: one store, and the calls that can be made of it. It lives in its user's process, or in an actor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distreplay.replay.options import Hindsight
from distreplay.replay.outside_ids import outside_only
from distreplay.replay.spec import Spec
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.counts import Counts
from distreplay.replay.storage.drawing import Candidates, Drawer, DrawRequest, Totals
from distreplay.replay.storage.layout import AHEAD, Field, Layout
from distreplay.replay.storage.mirror import Device, Tensor
from distreplay.replay.storage.repeats import PushId, Repeats
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.saving import Saver
from distreplay.replay.storage.store import Store, key_prefix
from distreplay.replay.storage.storing import PriorityUpdate, Receipt, Storer
from distreplay.replay.storage.undoing import Undoer
from distreplay.replay.storage.unsaved import OpenSaves, SaveRequest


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


class OutsideSteps(NamedTuple):
    ends: dict[str, int]  # by outside actor: where the last of its steps that are in the shard ends
    aside: list[int]  # the ids of such actors' episodes that are set aside


class Shard:
    """Passes each call to the part whose job it is: `Storer`, `Repeats`, `Drawer`, `Undoer` or `Saver`.

    With a `device`, it mirrors its observations there for the draws that ask for them `on_device`.
    """

    def __init__(self, plan: ShardPlan, device: Device | None = None) -> None:
        store = Store(Layout(plan.spec), plan.capacity, key_prefix(plan.index, plan.incarnation), plan.disk)
        rng = np.random.default_rng(plan.seed)
        counts = Counts()
        saves = OpenSaves()
        self.plan = plan
        self.store = store
        self._counts = counts
        self._storer = Storer(store, saves, counts)
        self._repeats = Repeats()
        self._drawer = Drawer(store, plan.hindsight, rng, counts, device)
        self._undoer = Undoer(store, rng, counts)
        self._saver = Saver(
            store=store, saves=saves, repeats=self._repeats, counts=counts, rng=rng, incarnation=plan.incarnation
        )

    # Storing

    def push(self, block: Block, push: PushId | None = None, aside: Collection[int] = ()) -> Receipt:
        """Store a block, unless this push was stored before.

        The episodes with the ids `aside` are set aside in the same call, so no draw and no flush comes between.
        """
        if push is not None and self._repeats.has(push):
            self._counts.repeated_pushes += 1
            return self._storer.receipt()
        self._storer.write(block)
        if aside:
            self.store.set_aside(aside)
        if push is not None:
            self._repeats.record(push)
        return self._storer.receipt()

    def mirrored_fields(self) -> list[Field]:
        """The fields that it has on its device."""
        return self._drawer.mirror.fields if self._drawer.mirror else []

    def mirror_newest(self, rows: np.ndarray, tensors: Mapping[str, Tensor]) -> None:
        """As `Mirror.take_over`."""
        if self._drawer.mirror:
            self._drawer.mirror.take_over(rows, tensors)

    def open_to_ingest(self, life: int) -> OutsideSteps:
        """Say what it has of outside actors. From now on only the ingest actor of this `life` can add to that."""
        self._repeats.hand_over(life)
        return OutsideSteps(self._repeats.outside_ends(), outside_only(self.store.aside.episodes))

    def update(self, updates: Sequence[PriorityUpdate]) -> None:
        self._storer.update(updates)

    def set_aside(self, episodes: Collection[int], journal_anyway: bool = False) -> int:
        """Stop drawing from the episodes with these ids. Returns how many of their steps are held aside.

        With `journal_anyway`, a journal writes the ids even if the shard has none of their steps.
        """
        self._undoer.forget()  # `undo` would bring back trees that have these steps
        return self._storer.set_aside(episodes, journal_anyway)

    def put_back(self, episodes: Collection[int]) -> int:
        """Undo `set_aside`. Returns how many steps of these episodes can be drawn."""
        self._undoer.forget()
        return self._storer.put_back(episodes)

    def receipt(self) -> Receipt:
        return self._storer.receipt()

    def acknowledge(self, durable: int, problem: str | None = None, lasting: bool = False) -> None:
        """Note that a journal has the rows before `durable`. From the first call on, only those are acknowledged."""
        self._storer.acknowledge(durable, problem, lasting)

    # Drawing. Calls that name the same `attempt` make up one draw, which `undo` takes back.

    def totals(self, request: DrawRequest, attempt: int = 0) -> Totals:
        self._undoer.remember(attempt)
        return self._drawer.totals(request)

    def draw(
        self, request: DrawRequest, count: int, updates: Sequence[PriorityUpdate] = (), attempt: int = 0, demos: int = 0
    ) -> tuple[Columns | None, Totals]:
        """Apply updates, then draw `count` rows for a batch's own share, and after them `demos` for the other.

        All are independent, and a row's `probability` is within its pool. Gives None if a share cannot be filled.
        """
        if updates:
            self._storer.update(updates)
        self._undoer.remember(attempt)
        return self._drawer.draw(request, count, demos)

    def sample_without_replacement(self, by: str | None, count: int, attempt: int = 0) -> list[Candidates | None]:
        """Draw up to `count` distinct whole episodes by priority, for a batch's own share and for the other.

        Each comes with its `sort_key`: those with the smallest over all shards are such a draw from the whole buffer.
        """
        self._undoer.remember(attempt)
        return self._drawer.candidates(by, count)

    def episodes(self, keys: np.ndarray, length: int, attempt: int = 0) -> Columns | None:
        """Read the episodes that start at `keys`, padded to `length`. Returns None if one has been evicted."""
        self._undoer.remember(attempt)
        return self._drawer.episodes(keys, length)

    def undo(self, attempt: int) -> None:
        """Restore the random state, counts and window trees from before a draw that was refused.

        It does nothing if another caller has drawn, added or updated since, as that would undo its work too.
        """
        self._undoer.undo(attempt)

    # Looking

    def get(self, keys: np.ndarray) -> Columns:
        """Read transitions under their own goals, with each priority as `priority/<name>`.

        `probability` is a step's weight in its pool, and `demo` says whether that is the demonstrations'.
        """
        return self._drawer.get(keys)

    def own_rewards(self, rows: np.ndarray) -> np.ndarray:
        """Compute a packed episode's rewards with this process's copy of the reward function."""
        return self._drawer.own_rewards(rows)

    def some_priorities(self, count: int) -> np.ndarray:
        """Return the main priority of up to `count` evenly spaced steps."""
        return self._drawer.some_priorities(count)

    def max_priorities(self) -> dict[str, float]:
        pools = self.store.pools
        return {name: max(pool.priorities[name].max_value() for pool in pools) for name in self.plan.spec.priorities}

    def keys(self) -> np.ndarray:
        return np.sort(self.store.keys(np.flatnonzero(self.store.is_drawable()))[0])

    def longest(self) -> int:
        """Return the length of the longest window that can be drawn."""
        return int(self.store.words[self.store.is_drawable(), AHEAD].max(initial=0))

    def episodes_aside(self) -> list[int]:
        """Return the ids of the episodes of which steps are held aside."""
        return np.unique(self.store.rows["episode"][self.store.aside.holds]).tolist()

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
            **asdict(self._counts),
        }

    # Saving and loading

    def snapshot(self) -> dict[str, Any]:
        """Return all of the shard's state but its rows and priorities, as in a manifest."""
        return self._saver.snapshot()

    def read(self, start: int, stop: int, max_bytes: int) -> Block | None:
        """Return a copy of the first rows from position `start` up to `stop`, or None if they have been evicted."""
        return self._saver.read(start, stop, max_bytes)

    def begin_save(
        self, save: SaveRequest, start: int, stop: int | None = None, priorities: bool = False
    ) -> tuple[dict[str, Any], Block | None]:
        """Return a snapshot, and the first of the rows that are held from position `start` up to `stop` or the head.

        The rest of those rows, and with `priorities` those of all rows, can be exported as they are now. The snapshot
        then has the names of the priorities.
        """
        return self._saver.begin(save, start, stop, priorities)

    def export(self, save: int) -> Block | None:
        """Return a save's next rows. Returns None if it has none left, or was silent for so long that it was ended."""
        return self._saver.next_rows(save)

    def export_priorities(self, save: int, name: str) -> np.ndarray | None:
        """Return the next values of one priority, as `export` does rows."""
        return self._saver.next_priorities(save, name)

    def end_save(self, save: int) -> None:
        self._saver.end(save)

    def begin_load(self, position: int, rows: int) -> None:
        self.store.start_at(position, rows)

    def load_rows(self, block: Block) -> None:
        self.store.write(block, past_capacity=True)

    def end_load(self, snapshot: Mapping[str, Any]) -> None:
        """Finish a load, and take over whichever counts, pushes and random state of a snapshot are given."""
        self._saver.load_snapshot(snapshot)

    def __getstate__(self) -> tuple[ShardPlan, dict[str, Any], list[Block]]:
        """Pickle a snapshot, as the store's arrays are views of each other, which a plain copy would take apart."""
        return self.plan, self.snapshot(), self._saver.all_rows()

    def __setstate__(self, pickled: tuple[ShardPlan, dict[str, Any], list[Block]]) -> None:
        plan, snapshot, blocks = pickled
        Shard.__init__(self, plan)
        self.begin_load(snapshot["tail"], snapshot["head"] - snapshot["tail"])
        for block in blocks:
            self.load_rows(block)
        self.end_load(snapshot)
