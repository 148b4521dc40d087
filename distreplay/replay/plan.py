"""A whole buffer's options and sizes, checked, and the plan of each of its shards."""

import os
import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.machine import format_bytes, free_memory
from distreplay.core.validation import whole
from distreplay.replay.frames.pages import disk_room
from distreplay.replay.options import Hindsight
from distreplay.replay.spec import Spec
from distreplay.replay.storage.layout import TREE_BYTES, Layout
from distreplay.replay.storage.mirror import mirrored_fields
from distreplay.replay.storage.relabel import Relabeller
from distreplay.replay.storage.shard import ShardPlan
from distreplay.replay.storage.store import INCARNATION_BITS, MAX_SHARDS, POSITION_BITS

MAX_CAPACITY = MAX_SHARDS * 2**POSITION_BITS  # as many rows as keys can tell apart
MAX_BATCH = 2**24
SMALL_DRAW_BYTES = 2**27  # up to this, finding out how much memory is free would cost a share of the draw's time


@dataclass(frozen=True)
class BufferPlan:
    spec: Spec
    hindsight: Hindsight | None
    capacity: int
    shards: int
    disk: Path | None = None  # a folder on each shard's node, for the frames
    measured: float | None = None  # the bytes that one observation's frames took in a trial
    saved_frame_bytes: int = 0  # of the steps that it is loaded with
    demo_rows: int = 0  # of a dataset, in the demonstrations' store
    demo_frame_bytes: int = 0  # of those
    device: str | None = None  # the type of the learners' device, if the shards are beside them and mirrored there

    def __post_init__(self) -> None:
        if isinstance(self.capacity, Real) and not isinstance(self.capacity, bool) and self.capacity % 1 == 0:
            object.__setattr__(self, "capacity", int(self.capacity))
        whole("capacity", self.capacity, most=MAX_CAPACITY)
        whole("shards", self.shards, most=MAX_SHARDS)
        object.__setattr__(self, "shards", int(self.shards))  # or positions would be NumPy's integers, and not JSON
        least = self.spec.history + 2
        if self.shard_capacity < least:
            raise InputError(
                f"capacity={self.capacity} leaves each of {self.shards} shards {self.shard_capacity} "
                f"observations, but one step needs {least}."
            )
        if self.hindsight is not None and not isinstance(self.hindsight, Hindsight):
            raise InputError(f"hindsight must be a Hindsight(...), not {self.hindsight!r}.")
        layout = self.layout
        if self.hindsight:
            Relabeller(layout, self.hindsight)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.spec)

    @cached_property
    def _transition_bytes(self) -> int:
        return self.layout.drawn_bytes()

    @property
    def shard_capacity(self) -> int:
        return self.capacity // self.shards

    @property
    def stores(self) -> int:
        """The number of shards, plus one if demonstrations are kept apart."""
        return self.shards + bool(self.spec.demo_share)

    @property
    def frame_bytes(self) -> float:
        """What one observation's frames take. Compressed ones count as nothing until they have been `measured`."""
        if self.measured is not None:
            return self.measured
        return self.layout.frame_bytes if self.spec.compress == "none" else 0

    @property
    def step_bytes(self) -> float:
        """The memory that one observation takes."""
        return self.layout.stored.bytes_per_row() + (0 if self.disk else self.frame_bytes) + self._host_mirror_bytes

    @property
    def device_step_bytes(self) -> int:
        """What one observation takes on a GPU, where its frames are not compressed."""
        if self.device in (None, "cpu"):
            return 0
        return sum(field.inline.size for field in mirrored_fields(self.layout.stored, self.hindsight))

    @property
    def device_bytes(self) -> int:
        """What one learner's GPU holds: a shard, and any mirror of demonstrations, which may be half empty."""
        return (-(-self.capacity // self.shards) + 2 * self._mirrored_demo_rows) * self.device_step_bytes

    @property
    def _mirrored_demo_rows(self) -> int:
        """Several learners share the demonstrations in a process that has no mirror."""
        return self.demo_rows if self.shards == 1 else 0

    @property
    def _host_mirror_bytes(self) -> int:
        """What a mirror on the CPU adds to one observation. It shares all but the frames with the rows."""
        if self.device != "cpu":
            return 0
        return sum(field.frame.size for field in mirrored_fields(self.layout.stored, self.hindsight) if field.frame)

    @property
    def demo_bytes(self) -> int:
        """The memory of the demonstrations' store. Its rows count twice, as they are copied when it grows."""
        frames = 0 if self.disk else self.demo_frame_bytes
        mirror = self._mirrored_demo_rows * self._host_mirror_bytes
        return int(2 * self.demo_rows * self.layout.stored.bytes_per_row() + frames + mirror)

    @property
    def person_bytes(self) -> int:
        """The memory of the trees that draw a person's steps, which lie among the others."""
        trees = 1 + len(self.spec.priorities)
        return int(self.capacity * (1 + trees * TREE_BYTES)) if self.spec.demo_share else 0

    @property
    def bytes(self) -> int:
        """The memory of the full buffer, with its demonstrations."""
        return int(self.capacity * self.step_bytes) + self.person_bytes + self.demo_bytes

    @property
    def disk_bytes(self) -> int:
        return int(self.capacity * self.frame_bytes) + self.demo_frame_bytes if self.disk else 0

    def with_demos(self, rows: int, frame_bytes: int) -> Self:
        """Return the plan with that much more in the demonstrations' store."""
        return replace(self, demo_rows=self.demo_rows + rows, demo_frame_bytes=self.demo_frame_bytes + frame_bytes)

    def check_length(self, steps: int, at_least: bool = False) -> None:
        """Refuse an episode that must stay whole and does not fit in a shard."""
        if steps >= self.shard_capacity and (option := self.spec.needs_whole(self.hindsight)):
            raise InputError(
                f"An episode of {'at least ' * at_least}{steps:,} steps takes {steps + 1:,} observations, but a "
                f"shard holds {self.shard_capacity:,}, and {option} needs whole episodes. Raise the capacity, or "
                "limit the episodes' length."
            )

    def piece_steps(self, wanted: int) -> int | None:
        """Return the steps after which a long episode is cut, so that a piece fits a shard. None: it stays whole."""
        room = self.shard_capacity // 2 - self.spec.history - self.spec.lookahead - 1
        return None if self.spec.needs_whole(self.hindsight) else max(min(wanted, room), 1)

    def check_memory(self, free: float | None = None, section: str = "") -> None:
        """Refuse a buffer that does not fit on this machine. `section` goes before a setting's name."""
        free = free_memory() if free is None else free
        if self.bytes > free:
            on_disk = f"keep its frames on a disk ({section}disk), " if self.frame_bytes and not self.disk else ""
            if self._host_mirror_bytes:
                on_disk = f"keep its frames compressed ({section}on_learner=false), "
            spread = "add learners" if self.device else "add shards"
            demos = f" with {format_bytes(self.demo_bytes)} of demonstrations" if self.demo_bytes else ""
            raise InputError(
                f"{section}capacity={self.capacity:,} needs {format_bytes(self.bytes)} at "
                f"{format_bytes(self.step_bytes)} a step{demos}, but {format_bytes(free)} is free. "
                f"Lower it, store less of each step, {on_disk}or {spread} on other nodes."
            )
        room = disk_room(self.disk) if self.disk else free
        if self.saved_frame_bytes > room:
            raise InputError(
                f"The saved frames take {format_bytes(self.saved_frame_bytes)}, but {self.disk or 'the memory'} has "
                f"room for {format_bytes(room)}. Set {section}disk to a folder that has more."
            )
        if self.disk_bytes > room:
            raise InputError(
                f"{section}capacity={self.capacity:,} needs {format_bytes(self.disk_bytes)} of disk at "
                f"{format_bytes(self.frame_bytes)} a step, but {self.disk} has room for {format_bytes(room)}. "
                f"Lower it, or choose another {section}disk."
            )

    def check_device_memory(self, free: float, section: str = "") -> None:
        """Refuse a mirror that does not fit in what is `free` on a learner's GPU."""
        if self.device_bytes > free:
            demos = f" and {self.demo_rows:,} of demonstrations" if self._mirrored_demo_rows else ""
            raise InputError(
                f"{section}capacity={self.capacity:,} needs {format_bytes(self.device_bytes)} on a learner's GPU, for "
                f"{self.shard_capacity:,} observations{demos} at {format_bytes(self.device_step_bytes)} each, but "
                f"{format_bytes(free)} is free there. Lower it, store less of each step, or set "
                f"{section}on_learner=false."
            )

    def check_draw(self, size: int, length: int = 0, ends_only: bool = False, decode: bool = True) -> None:
        """Refuse a batch of `size` transitions, or with a `length` of windows, that does not fit in free memory."""
        if size <= SMALL_DRAW_BYTES // (self._transition_bytes * (length + 1)):
            return
        if (needed := int(size) * self.layout.drawn_bytes(length, ends_only, decode)) > (free := free_memory()):
            what = f"{size:,} × {length:,} steps" if length else f"{size:,} transitions"
            raise InputError(
                f"A batch of {what} needs {format_bytes(needed)}, but {format_bytes(free)} is free. Lower the "
                f"batch size{' or the length' * bool(length)}."
            )

    def shard_plans(self, seed: np.random.SeedSequence, past: Collection[int] | None = None) -> list[ShardPlan]:
        """Plan each shard. Their incarnation differs from those in `past`, or without that follows from the seed."""
        *seeds, incarnation = (int(n) for n in seed.generate_state(self.stores + 1, np.uint64))
        incarnation = incarnation % 2**INCARNATION_BITS if past is None else new_incarnation(past)
        capacities = [*split_capacity(self.capacity, self.shards), None]
        return [
            ShardPlan(self.spec, self.hindsight, capacities[i], i, incarnation, seeds[i], self.disk)
            for i in range(self.stores)
        ]

    def describe(self) -> dict[str, Any]:
        """Return the plan as it goes into a manifest. `row` lets other programs read the chunks."""
        dtype = self.layout.stored.dtype
        return {
            "spec": self.spec.to_json(),
            "capacity": self.capacity,
            "shards": self.shards,
            "hindsight": self.hindsight is not None,
            "row": [[name, _type_name(dtype[name].base), dtype[name].shape] for name in dtype.names or ()],
        }


def _type_name(dtype: np.dtype) -> Any:
    return dtype.descr if dtype.names else dtype.str


def disk_folder(disk: Any) -> Path | None:
    """Check a buffer's `disk`. A relative path is taken from here, since a shard may run in another folder."""
    if disk is None:
        return None
    if not isinstance(disk, str | os.PathLike) or not (name := os.fsdecode(disk)) or "\0" in name:
        raise InputError(f"disk must be the path of a folder, not {disk!r}.")
    if "://" in name:
        raise InputError(f"disk must be a folder on each shard's node, not {disk!r}.")
    return Path(os.path.expanduser(name)).absolute()


def split_capacity(capacity: int, shards: int) -> list[int]:
    return [capacity // shards + (shard < capacity % shards) for shard in range(shards)]


def new_incarnation(past: Collection[int]) -> int:
    while (incarnation := secrets.randbits(INCARNATION_BITS)) in past:
        pass
    return incarnation
