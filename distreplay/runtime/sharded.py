"""The buffer whose shards are Ray actors."""

import atexit
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from distreplay.core.errors import ActorLost, InputError
from distreplay.core.machine import usable_cpus
from distreplay.core.rpc import ActorHandle, Reply
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.io.loading import SavedReplay
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.relabel import Relabeller
from distreplay.replay.storage.shard import Shard, ShardPlan
from distreplay.replay.storage.store import as_words
from distreplay.runtime.host import HostHandle
from distreplay.runtime.own_journal import OwnJournal
from distreplay.runtime.ray.joining import session
from distreplay.runtime.ray.local_cluster import LocalCluster


class _Closed:
    remote = True

    def call(self, *_: Any, **__: Any) -> Reply[Any]:
        raise InputError("This ShardedReplay has been closed.")


class ShardedReplay(ReplayBuffer):
    """`ReplayBuffer` on `shards` Ray actors, which draw as one buffer would.

    It starts a private Ray if none is running. Pass it to a task or an actor to add or draw from there.

    With a `journal`, a folder or a bucket's URI, steps are written there as they come, and the buffer starts from
    what is there already. All that was added before a `flush` survives a crash.
    """

    _private_ray: ClassVar[LocalCluster | None] = None
    _owners: ClassVar[int] = 0  # open buffers that were made in this process

    _actors: Sequence[HostHandle[Shard]] = ()
    _journal: OwnJournal | None = None
    _owns = False
    _reward_checked = False

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        capacity: int = 1_000_000,
        *,
        shards: int = 2,
        journal: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._journal = None if journal is None else OwnJournal(journal)
        try:
            super().__init__(observation_space, action_space, capacity, shards=shards, **options)
            if self._journal:
                self._journal.start(self.router.handles, self._description())
                atexit.register(self.close)
        except BaseException:
            self._release()
            raise

    def add_rows(
        self, packed: Sequence[np.ndarray], priorities: Sequence[Any] | None = None, *, demo: bool = False
    ) -> None:
        if self.hindsight and packed and not self._reward_checked:
            self._check_reward_function(packed[0])
        super().add_rows(packed, priorities, demo=demo)

    def flush(self) -> None:
        """Wait until the shards, and any journal, have all that this copy sent. Call it before a task returns."""
        with self._lock:
            if self._journal:
                self._journal.writer.hurry()
            self.router.settle(everything=True)
            len(self)

    def save(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Save as `ReplayBuffer` does. With no folder, bring the journal's priorities up to date."""
        journal = self._journal
        if journal and (folder is None or _same_place(folder, journal)):
            with self._lock:
                len(self)  # this sends waiting updates
                journal.save(self._description())
        elif folder is None:
            raise InputError("Give a folder to save to. Only the buffer that was made with a journal needs none.")
        else:
            super().save(folder)

    def close(self) -> None:
        """Save to any journal. Then stop the shards, and the private Ray if no other buffer uses it.

        On a copy that was passed to a task or an actor, it only flushes and disconnects.
        """
        if not self._owns and self._is_open:
            self.flush()
        try:
            if self._journal and self._is_open and session():
                with contextlib.suppress(ActorLost):  # the journal has what that shard acknowledged
                    self.router.settle(everything=True, durable=False)
                    self.save()
        finally:
            self._release()

    @property
    def _is_open(self) -> bool:
        return hasattr(self, "router") and not isinstance(self.router.handles[0], _Closed)

    def _release(self) -> None:
        if self._is_open:
            self.router.disconnect(_Closed())
        journal, self._journal = self._journal, None
        try:
            if journal:
                atexit.unregister(self.close)
                journal.close()
        finally:
            self._stop_shards()

    def _stop_shards(self) -> None:
        if self._owns:
            self._owns = False
            for actor in self._actors:
                actor.close()
            ShardedReplay._owners -= 1
            if not ShardedReplay._owners and ShardedReplay._private_ray:
                private, ShardedReplay._private_ray = ShardedReplay._private_ray, None
                private.close()

    def _create(self, plan: BufferPlan, seed: int | None, past: list[int] | None = None) -> None:
        if past is None and self._journal and (saved := self._journal.saved):
            saved.check(plan.spec, plan.hindsight, plan.capacity)
            self._create_from(saved, saved.with_frame_bytes(plan), None, self._journal.segments)
        else:
            super()._create(plan, seed, past)

    @classmethod
    def _shards_to_load(cls, saved: SavedReplay) -> int:
        return saved.shards

    def _start(self, plan: BufferPlan, shards: list[ShardPlan]) -> list[ActorHandle[Shard]]:
        running = session()
        if not running or len(running.nodes()) == 1:
            plan.check_memory()
        if not running:
            if ShardedReplay._private_ray:  # its user shut it down
                ShardedReplay._private_ray.close()
            ShardedReplay._private_ray = LocalCluster(usable_cpus())
        from distreplay.runtime.ray.actor_handles import spawn

        self._owns = True
        ShardedReplay._owners += 1
        try:
            self._actors = [spawn("shard", num_cpus=0) for _ in shards]
            try:
                replies = [actor.create(Shard, shard) for actor, shard in zip(self._actors, shards, strict=True)]
            except TypeError as error:
                raise InputError(f"Hindsight's functions cannot be sent to the shards: {error}") from None
            for reply in replies:
                reply.result()
        except BaseException:
            self._stop_shards()
            raise
        return list(self._actors)

    def _check_reward_function(self, rows: np.ndarray) -> None:
        """Raise InputError if a shard's copy of the reward function gives other values than the one here.

        Pickling an env's method may rebuild the env from its constructor's arguments, and lose later changes.
        """
        assert self.hindsight
        theirs = self.router.handles[0].call(Shard.own_rewards, rows).result()
        if not np.allclose(theirs, rows["reward"][:-1], rtol=1e-4, atol=1e-6):
            ours = Relabeller(self.plan.layout, self.hindsight).own_rewards(as_words(rows), np.arange(len(rows) - 1))
            if len(differ := np.flatnonzero(~np.isclose(ours, theirs, rtol=1e-4, atol=1e-6))):
                raise InputError(
                    f"The reward function gives {ours[differ[0]]:g} here but {theirs[differ[0]]:g} on a shard. An "
                    "env is rebuilt there from its constructor's arguments, so pass its settings to the constructor."
                )
        self._reward_checked = True


def _same_place(folder: str | os.PathLike[str], journal: OwnJournal) -> bool:
    named = os.fspath(folder).rstrip("/") == journal.folder.name
    return named or Path(folder).expanduser().resolve() == journal.folder.path.resolve()
