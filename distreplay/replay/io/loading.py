"""Reading a saved buffer into shards: each into its own, or repacked for another number or size."""

import dataclasses
import heapq
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.core.errors import CorruptError, InputError
from distreplay.core.files import exists, read_manifest
from distreplay.core.rpc import ActorHandle
from distreplay.replay.io import format_2
from distreplay.replay.io.saving import DATA_FOLDERS, FORMAT, MANIFEST, VERSION
from distreplay.replay.journal import format_1
from distreplay.replay.journal.folder import files_of
from distreplay.replay.journal.log import SEGMENT_BYTES
from distreplay.replay.journal.recovery import read_blocks, recover
from distreplay.replay.journal.segment import Entry
from distreplay.replay.options import Hindsight
from distreplay.replay.outside_ids import outside_only, outside_steps
from distreplay.replay.plan import BufferPlan, disk_folder, split_capacity
from distreplay.replay.spec import MAIN, Spec
from distreplay.replay.storage.block import Block, cut, join
from distreplay.replay.storage.layout import IS_STEP, Layout
from distreplay.replay.storage.shard import Shard

_LOAD_OPTIONS = (
    "n_step", "gamma", "reward_clip", "derived", "window", "sequences", "whole_episodes", "demo_share", "compress",
)  # fmt: skip

log = logging.getLogger(__name__)


class SavedReplay:
    """A manifest and its files. `stores` describes the shards as the manifest does, until a recovery changes it."""

    def __init__(self, folder: Path) -> None:
        if not exists(folder / MANIFEST):
            raise CorruptError(f"{folder} holds no saved buffer: it has no {MANIFEST}.")
        self.folder = folder
        self.manifest = read_manifest(folder / MANIFEST, FORMAT, VERSION)
        if self.manifest["data"] not in DATA_FOLDERS:
            raise CorruptError(f"{folder / MANIFEST} keeps its data in {self.manifest['data']!r}.")
        self.data = (folder / self.manifest["data"]).resolve()
        self.spec = Spec.from_json(self.manifest["spec"])
        self.capacity: int = self.manifest["capacity"]
        self.shards: int = self.manifest["shards"]
        # The shards, then demonstrations.
        self.stores = [format_2.upgraded(format_1.upgraded(entry)) for entry in self.manifest["stores"]]
        self.layout = Layout(self.spec)
        self.has_journal: bool = self.manifest.get("journal", False)  # a buffer's own; a run follows its logs itself
        self.notes: list[Mapping[str, Any]] = []  # of each log's newest flush after the manifest
        self.lost_past_head = 0  # steps in damaged segments that are newer than `stores`
        self.damaged: list[str] = []  # the files that a recovery left out
        self._as_written = self.stores  # which differ from `stores` where format 2 has a person's steps twice
        self._edits: dict[str, format_2.Edit] = {}  # by log: what makes up that difference

    @property
    def added(self) -> int:
        """The steps that the shards were ever given, each counted once."""
        return sum(map(steps_added, self.stores))

    @property
    def interventions(self) -> int:
        """The steps that can be drawn, and that a person took."""
        return sum(entry["interventions"] for entry in self.stores)

    def verify(self, follow: bool = False) -> None:
        """Raise CorruptError if any file is damaged. With `follow`, take in the journal's later segments too."""
        if damage := self._recover(follow):
            more = f" {len(damage) - 1:,} more files are damaged." * (len(damage) > 1)
            raise CorruptError(
                f"{damage[0]}{more} A resume, or ReplayBuffer.load with skip_damaged=True, goes on with the rest."
            )

    def recover(self, follow: bool) -> None:
        """Leave out damaged files, with a warning for each. With `follow`, take in the journal's later segments."""
        for message in self._recover(follow):
            log.warning("%s", message)

    def follow_journal(self) -> None:
        """Take in the journal's later segments, without reading the earlier ones."""
        self._recover(follow=True, check_listed=False)

    def without_journal(self) -> None:
        """Count only what the manifest lists, without checking its files."""
        self._recover(follow=False, check_listed=False)

    def check_files(self, skip_damaged: bool = False) -> None:
        """Prepare for reading. Damage is an error, unless it is to be skipped or this is a journal's folder."""
        if skip_damaged or self.has_journal:
            self.recover(self.has_journal)
        else:
            self.verify()

    def plan(self, hindsight: Hindsight | None, capacity: int, shards: int, options: dict[str, Any]) -> BufferPlan:
        """Return the saved buffer's plan with the changes that `ReplayBuffer.load` was given, once they are checked."""
        if self.manifest["hindsight"] and hindsight is None:
            raise InputError(
                f"{self.folder} was saved with hindsight. Functions are not saved: pass hindsight=… again."
            )
        if unknown := [name for name in options if name not in (*_LOAD_OPTIONS, "priority", "disk")]:
            raise InputError(f"load can change priority, disk, {', '.join(_LOAD_OPTIONS)}; but not {unknown[0]}.")
        if "priority" in options:
            priorities = {**self.spec.priorities, MAIN: options.pop("priority")}
            options["priorities"] = {name: value for name, value in priorities.items() if value is not None}
        disk = disk_folder(options.pop("disk", None))
        if options.setdefault("compress", self.spec.compress or "auto") is None:
            options["compress"] = "none"
        plan = BufferPlan(dataclasses.replace(self.spec, **options), hindsight, capacity, shards, disk)
        self.check(plan.spec, hindsight, plan.capacity)
        return self.with_frame_bytes(plan)

    def with_frame_bytes(self, plan: BufferPlan) -> BufferPlan:
        """Return `plan` with the size of the saved frames and demonstrations, to be refused where they do not fit."""
        if not self._keeps_rows(plan):
            return plan
        demos = self.stores[self.shards :]
        rows = sum(entry["head"] - entry["tail"] for entry in demos)
        plan = plan.with_demos(rows, self._frame_bytes(demos))
        return dataclasses.replace(plan, saved_frame_bytes=self._frame_bytes(self.stores))

    def check(self, spec: Spec, hindsight: Hindsight | None, capacity: int) -> None:
        """Refuse a buffer that could not hold all that was saved, or draw it rightly."""
        saved = self.spec
        shards = self.stores[: self.shards]
        for what, was, now in (
            ("observations", saved.stored, spec.stored),
            ("actions", saved.action, spec.action),
            ("frame stacks", saved.frame_stack, spec.frame_stack),
            ("rows of history for burn-in, stacks and past actions", saved.history, spec.history),
            ("stored fields", _fields(self.layout), _fields(Layout(spec))),
        ):
            if was != now:
                raise InputError(f"{self.folder} was saved with {what} {was}, but this buffer has {now}.")
        rows = sum(entry["head"] - entry["tail"] for entry in shards)
        if capacity < min(rows, self.capacity):
            raise InputError(
                f"{self.folder} holds {rows:,} observations, and capacity={capacity:,} would drop some. "
                f"Give at least {min(rows, self.capacity):,}."
            )
        if not spec.demo_share and any(entry["size"] + entry["set_aside"] for entry in self.stores[self.shards :]):
            raise InputError(f"{self.folder} holds demonstrations, which a demo_share of 0 would drop.")
        if (option := spec.needs_whole(hindsight)) and any(entry["has_pieces"] for entry in self.stores):
            raise InputError(f"{option} needs whole episodes, but those in {self.folder} were cut into pieces.")
        if (reach := min(entry["reach"] for entry in self.stores)) <= spec.lookahead:
            raise InputError(
                f"The episodes in {self.folder} were cut into pieces for an n_step or window of up to {reach}, "
                f"not {spec.lookahead + 1}."
            )

    def keeps_shards(self, plan: BufferPlan) -> bool:
        """Return whether each saved shard goes into the shard of the same number."""
        shares = zip(self.stores, split_capacity(plan.capacity, plan.shards), strict=False)
        fits = all(entry["head"] - entry["tail"] <= share for entry, share in shares)
        return plan.shards == self.shards and (fits or plan.capacity == self.capacity)

    def keeps_segments(self, plan: BufferPlan) -> bool:
        """Return whether the saved segments describe each shard of `plan`, once it is filled."""
        return self.keeps_shards(plan) and self._keeps_rows(plan) and not self._edits

    def restore(self, handles: Sequence[ActorHandle[Shard]], plan: BufferPlan) -> dict[int, Entry]:
        """Fill empty shards. Returns the entries of those that their saved segments still describe."""
        sources = {plan.shards: self.shards} if plan.stores > plan.shards and len(self.stores) > self.shards else {}
        if self.keeps_shards(plan):
            sources |= {shard: shard for shard in range(plan.shards)}
        else:
            self._repack(handles[: plan.shards], plan.layout)
        entries = {shard: self._fill(handles[shard], source, plan.layout) for shard, source in sources.items()}
        return entries if self._keeps_rows(plan) and not self._edits else {}

    def blocks(self, entry: Entry, spec: Spec | None = None) -> Iterator[Block]:
        """Yield one store's rows, oldest first, with the priorities of `spec` or the saved one."""
        blocks = read_blocks(self.data, entry, self.layout, list((spec or self.spec).priorities))
        edit = self._edits.get(entry["log"])
        return edit.to_blocks(blocks, entry["tail"]) if edit else blocks

    def _fill(self, handle: ActorHandle[Shard], source: int, layout: Layout) -> Entry:
        entry = self.stores[source]
        blocks = self.blocks(entry, layout.spec)
        if self._edits and source == self.shards:  # the copies that are left out are to take no memory
            blocks = segments(blocks, layout.spec.history)
        return _fill_shard(handle, entry, blocks, layout)

    def _frame_bytes(self, entries: Sequence[Entry]) -> int:
        """Return about how much of some stores' files is frames of rows that are still held."""
        row = self.layout.stored.dtype.itemsize + 8 * len(self.spec.priorities)
        total = 0
        for entry in entries if self.layout.frames else ():
            for chunk in entry["chunks"]:
                held = chunk["rows"] - max(entry["tail"] - chunk["start"], 0)
                total += (chunk["bytes"] / chunk["rows"] - row) * held
        return int(total)

    def _keeps_rows(self, plan: BufferPlan) -> bool:
        return self.layout.stored.dtype == plan.layout.stored.dtype

    def _recover(self, follow: bool, check_listed: bool = True) -> list[str]:
        """Bring `stores` in line with the files. Returns a message for each that is damaged."""
        if check_listed and files_of(self.stores) and not exists(self.data):
            raise CorruptError(f"{self.data}, which holds the steps, is missing.")
        found = [recover(self.data, entry, follow, check_listed) for entry in self._as_written]
        self._as_written = [one.entry for one in found]
        self.notes = [one.notes for one in found]
        self.damaged = [name for one in found for name in one.damaged]
        self.lost_past_head = sum(one.lost_past_head for one in found)
        self.stores = self._as_written
        self._edits = {}
        if format_2.has_copies(self.manifest["version"], self.stores):
            self._leave_out_copies()
        self._share_take_backs()
        return [message for one in found for message in one.damage]

    def _share_take_backs(self) -> None:
        """Set aside in all stores what an outside actor took back while one of them was missing."""
        taken_back = {episode for entry in self.stores for episode in outside_only(entry["aside"])}
        for entry in self.stores:
            entry["aside"] = sorted(taken_back.union(entry["aside"]))

    def _leave_out_copies(self) -> None:
        edits = format_2.without_copies(self.stores, self.blocks, self.spec.history)
        self._edits = {entry["log"]: edit for entry, edit in zip(self.stores, edits, strict=True)}
        self.stores = [edit.to_entry(entry) for entry, edit in zip(self.stores, edits, strict=True)]

    def _repack(self, handles: Sequence[ActorHandle[Shard]], layout: Layout) -> None:
        """Spread the saved segments over other shards: oldest first, each to the shard that holds the fewest rows."""
        totals = [0] * len(handles)
        targets = []
        spec = layout.spec
        for rows, _, _ in self._by_age(spec):
            targets.append(totals.index(min(totals)))
            totals[targets[-1]] += len(rows)
        for handle, total in zip(handles, totals, strict=True):
            handle.call(Shard.begin_load, 0, total).result()
        waiting: list[list[Block]] = [[] for _ in handles]
        sizes = [0] * len(handles)
        for target, block in zip(targets, self._by_age(spec), strict=True):
            waiting[target].append(block)
            sizes[target] += block.nbytes
            totals[target] -= len(block.rows)
            if sizes[target] >= SEGMENT_BYTES // 2 or not totals[target]:
                handles[target].call(Shard.load_rows, layout.adopt(join(waiting[target]))).result()
                waiting[target] = []
                sizes[target] = 0
        shards = self.stores[: self.shards]
        counts = {name: sum(entry["counts"][name] for entry in shards) for name in shards[0]["counts"]}
        evicted = sum(entry["evicted"] for entry in shards)
        aside = sorted({episode for entry in shards for episode in entry["aside"]})
        first = {"evicted": evicted, "counts": counts, "outside": outside_steps(shards)}
        for index, handle in enumerate(handles):
            handle.call(Shard.end_load, {"aside": aside, **({} if index else first)}).result()

    def _by_age(self, spec: Spec) -> Iterator[Block]:
        def aged(entry: Entry) -> Iterator[tuple[int, Block]]:
            position = entry["tail"] - entry["head"]
            for block in segments(self.blocks(entry, spec), spec.history):
                yield position, block
                position += len(block.rows)

        merged = heapq.merge(*map(aged, self.stores[: self.shards]), key=lambda pair: pair[0])
        return (block for _, block in merged)


def steps_added(entry: Mapping[str, Any]) -> int:
    """The steps that a shard was ever given, by its snapshot, without those that format 2 gave another shard too."""
    return entry["size"] + entry["set_aside"] + entry["evicted"] - entry["copies"]


def holds_journal(folder: Path) -> bool:
    try:
        return bool(read_manifest(folder / MANIFEST, FORMAT, VERSION).get("journal"))
    except CorruptError:
        return False


def load_shard(folder: Path, entry: Entry, handle: ActorHandle[Shard], layout: Layout) -> Entry:
    """Fill an empty shard from segments. Returns the entry with the shard's counts, which a lost segment lowers."""
    return _fill_shard(handle, entry, read_blocks(folder, entry, layout, list(layout.spec.priorities)), layout)


def _fill_shard(handle: ActorHandle[Shard], entry: Entry, blocks: Iterator[Block], layout: Layout) -> Entry:
    handle.call(Shard.begin_load, entry["tail"], entry["head"] - entry["tail"]).result()
    for block in blocks:
        handle.call(Shard.load_rows, layout.adopt(block)).result()
    handle.call(Shard.end_load, {**entry, "chunks": None}).result()
    held = handle.call(Shard.snapshot).result()
    return {**entry, **{name: held[name] for name in ("size", "set_aside", "interventions")}}


def segments(blocks: Iterator[Block], history: int) -> Iterator[Block]:
    """Regroup consecutive rows into segments. One whose first rows were evicted is rewritten to need none of them."""
    parts: list[Block] = []
    for block in blocks:
        rows = block.rows
        ahead = rows["ahead"]
        start = 0
        while start < len(rows):
            stop = start + int(ahead[start]) + 1
            parts.append(cut(block, start, stop))
            if stop <= len(rows):
                segment = join(parts)
                parts = []
                if segment.rows["behind"][0]:
                    kept = segment.rows
                    kept["behind"] = np.arange(len(kept))
                    kept["flags"][np.minimum(kept["step"], history) > kept["behind"]] &= ~IS_STEP
                if (segment.rows["flags"] & IS_STEP).any():
                    yield segment
            start = stop


def _fields(layout: Layout) -> list[str]:
    return [f"{field.name} {field.dtype} {field.shape}" for field in layout.fields.values()]
