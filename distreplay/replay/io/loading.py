"""Reading a saved buffer into shards: each into its own, or repacked for another number or size."""

import dataclasses
import heapq
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.errors import CorruptError, InputError
from distreplay.files import read_manifest, verify
from distreplay.replay.io.saving import CHUNK_BYTES, DATA_FOLDERS, FORMAT, MANIFEST, VERSION, files_of
from distreplay.replay.options import Hindsight
from distreplay.replay.plan import BufferPlan, split_capacity
from distreplay.replay.spec import MAIN, Spec
from distreplay.replay.storage.block import Block, cut, join
from distreplay.replay.storage.layout import IS_STEP, Layout
from distreplay.replay.storage.shard import Shard
from distreplay.rpc import ActorHandle

_LOAD_OPTIONS = ("n_step", "gamma", "reward_clip", "derived", "window", "whole_episodes", "demo_share")


class SavedReplay:
    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).is_file():
            raise CorruptError(f"{folder} holds no saved buffer: it has no {MANIFEST}.")
        self.folder = folder
        self.manifest = read_manifest(folder / MANIFEST, FORMAT, VERSION)
        if self.manifest["data"] not in DATA_FOLDERS:
            raise CorruptError(f"{folder / MANIFEST} keeps its data in {self.manifest['data']!r}.")
        self.data = (folder / self.manifest["data"]).resolve()
        self.spec = Spec.from_json(self.manifest["spec"])
        self.capacity: int = self.manifest["capacity"]
        self.shards: int = self.manifest["shards"]
        self.stores: list[dict[str, Any]] = self.manifest["stores"]  # the shards, then any demonstrations
        self._layout = Layout(self.spec)

    def verify(self, stores: slice = slice(None)) -> None:
        for entry in files_of(self.stores[stores]):
            verify(self.data, entry)

    def plan(self, hindsight: Hindsight | None, capacity: int, shards: int, options: dict[str, Any]) -> BufferPlan:
        """Return the saved buffer's plan with the changes that `ReplayBuffer.load` was given, once they are checked."""
        if self.manifest["hindsight"] and hindsight is None:
            raise InputError(
                f"{self.folder} was saved with hindsight. Functions are not saved: pass hindsight=… again."
            )
        if unknown := [name for name in options if name not in (*_LOAD_OPTIONS, "priority")]:
            raise InputError(f"load can change priority, {', '.join(_LOAD_OPTIONS)}; but not {unknown[0]}.")
        if "priority" in options:
            priorities = {**self.spec.priorities, MAIN: options.pop("priority")}
            options["priorities"] = {name: value for name, value in priorities.items() if value is not None}
        plan = BufferPlan(dataclasses.replace(self.spec, **options), hindsight, capacity, shards)
        self.check(plan.spec, hindsight, plan.capacity)
        return plan

    def check(self, spec: Spec, hindsight: Hindsight | None, capacity: int) -> None:
        """Refuse a buffer that could not hold all that was saved, or draw it rightly."""
        saved, shards = self.spec, self.stores[: self.shards]
        for what, was, now in (
            ("observations", saved.stored, spec.stored),
            ("actions", saved.action, spec.action),
            ("frame stacks", saved.frame_stack, spec.frame_stack),
            ("rows of history for stacks and past actions", saved.history, spec.history),
            ("stored fields", _fields(self._layout), _fields(Layout(spec))),
        ):
            if was != now:
                raise InputError(f"{self.folder} was saved with {what} {was}, but this buffer has {now}.")
        rows = sum(entry["head"] - entry["tail"] for entry in shards)
        if capacity < min(rows, self.capacity):
            raise InputError(
                f"{self.folder} holds {rows:,} observations, and capacity={capacity:,} would drop some. "
                f"Give at least {min(rows, self.capacity):,}."
            )
        if not spec.demo_share and any(entry["size"] for entry in self.stores[self.shards :]):
            raise InputError(f"{self.folder} holds demonstrations, which a demo_share of 0 would drop.")
        if (option := spec.needs_whole(hindsight)) and any(entry["has_pieces"] for entry in self.stores):
            raise InputError(f"{option} needs whole episodes, but those in {self.folder} were cut into pieces.")
        if (reach := min(entry["reach"] for entry in self.stores)) <= spec.lookahead:
            raise InputError(
                f"The episodes in {self.folder} were cut into pieces for an n_step or window of up to {reach}, "
                f"not {spec.lookahead + 1}."
            )

    def keeps_shards(self, capacity: int, shards: int) -> bool:
        """Return whether each saved shard goes into the shard of the same number."""
        shares = zip(self.stores, split_capacity(capacity, shards), strict=False)
        fits = all(entry["head"] - entry["tail"] <= share for entry, share in shares)
        return shards == self.shards and (fits or capacity == self.capacity)

    def restore(self, handles: Sequence[ActorHandle[Shard]], spec: Spec, capacity: int, shards: int) -> dict[int, list]:
        """Fill empty shards. Returns the saved chunks that still describe each, for a `ChunkPool`."""
        known = {}
        if self.keeps_shards(capacity, shards):
            known = {shard: self.restore_one(shard, handles[shard], spec) for shard in range(shards)}
        else:
            self._repack(handles[:shards], spec)
        if len(handles) > shards and len(self.stores) > self.shards:
            known[shards] = self.restore_one(self.shards, handles[shards], spec)
        return known

    def restore_one(self, store: int, handle: ActorHandle[Shard], spec: Spec) -> list[dict[str, Any]]:
        entry = self.stores[store]
        handle.call(Shard.begin_load, entry["tail"], entry["head"] - entry["tail"]).result()
        for block in self.blocks(entry, spec):
            handle.call(Shard.load_rows, block).result()
        handle.call(Shard.end_load, entry).result()
        return list(entry["chunks"])

    def blocks(self, entry: Mapping[str, Any], spec: Spec) -> Iterator[Block]:
        """Yield one store's rows, oldest first. A priority that was not saved starts at 1."""
        tail, head, dtype = entry["tail"], entry["head"], self._layout.dtype
        saved = {name: self._open(file, "f8", (head - tail,)) for name, file in entry["priorities"].items()}
        position = tail
        for chunk in entry["chunks"]:
            if not chunk["start"] <= position < chunk["start"] + chunk["rows"]:
                break
            raw = self._open(chunk, "u1", (chunk["rows"], dtype.itemsize))[position - chunk["start"] :]
            rows, at = np.array(raw).view(dtype).ravel(), slice(position - tail, position - tail + len(raw))
            values = {n: np.array(saved[n][at]) if n in saved else np.ones(len(rows)) for n in spec.priorities}
            yield Block(rows, values)
            position += len(rows)
        if position != head:
            raise CorruptError(f"The chunks of {self.folder} hold {position - tail:,} of {head - tail:,} rows.")

    def _open(self, file: Mapping[str, Any], dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        path = self.data / file["file"]
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise CorruptError(f"{path} cannot be read: {error}") from None
        if (array.dtype, array.shape) != (dtype, shape):
            raise CorruptError(f"{path} holds {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}.")
        return array

    def _repack(self, handles: Sequence[ActorHandle[Shard]], spec: Spec) -> None:
        """Spread the saved segments over other shards: oldest first, each to the shard that holds the fewest rows."""
        totals, targets = [0] * len(handles), []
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
            if sizes[target] >= CHUNK_BYTES // 4 or not totals[target]:
                handles[target].call(Shard.load_rows, join(waiting[target])).result()
                waiting[target], sizes[target] = [], 0
        shards = self.stores[: self.shards]
        counts = {name: sum(entry["counts"][name] for entry in shards) for name in shards[0]["counts"]}
        evicted = sum(entry["evicted"] for entry in shards)
        handles[0].call(Shard.end_load, {"evicted": evicted, "counts": counts}).result()

    def _by_age(self, spec: Spec) -> Iterator[Block]:
        def aged(entry: Mapping[str, Any]) -> Iterator[tuple[int, Block]]:
            position = entry["tail"] - entry["head"]
            for block in segments(self.blocks(entry, spec), spec.history):
                yield position, block
                position += len(block.rows)

        merged = heapq.merge(*map(aged, self.stores[: self.shards]), key=lambda pair: pair[0])
        return (block for _, block in merged)


def segments(blocks: Iterator[Block], history: int) -> Iterator[Block]:
    """Regroup consecutive rows into segments. One whose first rows were evicted is rewritten to need none of them."""
    parts: list[Block] = []
    for block in blocks:
        rows = block.rows
        ahead, start = rows["ahead"], 0
        while start < len(rows):
            stop = start + int(ahead[start]) + 1
            parts.append(cut(block, start, stop))
            if stop <= len(rows):
                segment, parts = join(parts), []
                if segment.rows["behind"][0]:
                    kept = segment.rows
                    kept["behind"] = np.arange(len(kept))
                    kept["flags"][np.minimum(kept["step"], history) > kept["behind"]] &= ~IS_STEP
                if (segment.rows["flags"] & IS_STEP).any():
                    yield segment
            start = stop


def _fields(layout: Layout) -> list[str]:
    return [f"{field.name} {field.dtype} {field.shape}" for field in layout.fields.values()]
