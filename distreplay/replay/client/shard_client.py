"""One client's traffic with the shards: pushes that are stored exactly once, and priority updates."""

from __future__ import annotations

import logging
import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreplay.errors import ActorLost
from distreplay.replay.storage.shard import Shard, Stamp, Update
from distreplay.replay.storage.store import shard_of
from distreplay.rpc import ActorHandle, Reply

MAX_PUSHES, MAX_PUSH_BYTES = 16, 16_000_000  # in flight; Ray's object store holds them meanwhile
MAX_HELD_UPDATES = 512
RETRY_SECONDS = 1.0

# At DEBUG, one record for each push that a shard acknowledged, with `shard`, `key`, `rows` and `sent_at`.
receipts = logging.getLogger("distreplay.receipts")


@dataclass
class _Push:
    shard: int
    number: int
    rows: np.ndarray
    priorities: Mapping[str, np.ndarray]
    sent: tuple[ActorHandle, Reply] | None = None
    sent_at: float = 0.0


class _Away:
    remote = True

    def call(self, method: str, *args: Any) -> Reply:
        raise ActorLost("The shard is being replaced.")

    def close(self) -> None:
        pass


class ShardClient:
    """`links[:shards]` share the capacity; one more, if there, holds demonstrations.

    A `supervised` fleet works around a lost shard until `relink` brings its replacement, and a link of None
    stands for one that is away. Any other raises.
    """

    def __init__(self, handles: Sequence[ActorHandle | None], shards: int, supervised: bool = False) -> None:
        self.handles, self.shards, self.supervised = [handle or _Away() for handle in handles], shards, supervised
        self.remote = any(handle.remote for handle in self.handles)
        self.demos = shards if len(handles) > shards else None
        self.turn = 0
        self.prefetchers = 0  # while there are any, updates wait to travel with their next request
        self._source = secrets.randbits(62)
        self._pushes = 0
        self._outbox: list[_Push] = []
        self._updates: list[Update] = []
        self._retry_at = {shard: math.inf for shard, handle in enumerate(handles) if handle is None}

    def is_up(self, shard: int) -> bool:
        return shard not in self._retry_at or time.monotonic() >= self._retry_at[shard]

    def set_shard(self, shard: int, handle: ActorHandle | None) -> None:
        self.handles[shard] = handle or _Away()
        self._retry_at[shard] = 0.0 if handle else math.inf
        for push in self._outbox:
            if push.shard == shard:
                push.sent = None
        self.settle()

    def awaited(self, shard: int, sent: tuple[ActorHandle, Reply] | None) -> Reply | None:
        """The reply, unless its shard has been replaced: an answer left on a lost node may never arrive."""
        return sent[1] if sent and sent[0] is self.handles[shard] else None

    def disconnect(self, closed: ActorHandle) -> None:
        self.handles, self._outbox, self._updates = [closed] * len(self.handles), [], []

    def ask(self, method: str, *args: Any) -> list[Any]:
        """Every shard's answer, after all earlier calls; None from one that is lost."""
        self.flush()
        sent = [self.send(shard, method, *args) for shard in range(len(self.handles))]
        return [self.receive(shard, call) for shard, call in enumerate(sent)]

    def send(self, shard: int, method: str, *args: Any) -> tuple[ActorHandle, Reply] | None:
        handle = self.handles[shard]
        return (handle, handle.call(method, *args)) if self.is_up(shard) else None

    def receive(self, shard: int, sent: tuple[ActorHandle, Reply] | None, lost: Any = None) -> Any:
        if (reply := self.awaited(shard, sent)) is None:
            return lost
        try:
            return reply.result()
        except ActorLost:
            if not self.supervised:
                raise
            self._retry_at[shard] = time.monotonic() + RETRY_SECONDS
            return lost

    def next_shard(self) -> int:
        """The shards take turns; a lost one is passed over while another is up."""
        shard = self.turn
        if not self.is_up(shard):
            shard = next(filter(self.is_up, ((shard + i) % self.shards for i in range(self.shards))), shard)
        self.turn = (shard + 1) % self.shards
        return shard

    def push(self, shard: int, rows: np.ndarray, priorities: Mapping[str, np.ndarray]) -> None:
        self.flush()
        if not self.remote:
            self.handles[shard].call(Shard.push, rows, priorities)
            return
        self._outbox.append(_Push(shard, self._pushes, rows, priorities))
        self._pushes += 1
        self.settle()

    def settle(self, everything: bool = False) -> int:
        """Collect answers, and send again what a lost shard did not answer. Returns the pushes still out.

        Waits while too much is in flight, or for `everything`; but never for a lost shard.
        """
        for push in list(self._outbox):
            if push.sent is None:
                stamp = Stamp(self._source, push.number, self._outbox[0].number)
                push.sent_at = time.time()
                push.sent = self.send(push.shard, Shard.push, push.rows, push.priorities, stamp)
        flying = [push for push in self._outbox if push.sent]
        size = sum(push.rows.nbytes for push in flying)
        for left, push in zip(range(len(flying), 0, -1), flying, strict=True):
            crowded = left > MAX_PUSHES or (left > 1 and size > MAX_PUSH_BYTES)
            size -= push.rows.nbytes
            if push.sent and (everything or crowded or push.sent[1].wait(0)):
                key, push.sent = self.receive(push.shard, push.sent, lost=False), None
                if key is not False:
                    self._outbox = [other for other in self._outbox if other is not push]
                    about = {"shard": push.shard, "key": key, "rows": push.rows, "sent_at": push.sent_at}
                    receipts.debug("Shard %d stored %d rows.", push.shard, len(push.rows), extra=about)
        return len(self._outbox)

    def update(self, name: str, keys: np.ndarray, values: np.ndarray) -> None:
        if len(self.handles) == 1 and not self.remote:
            self.handles[0].call(Shard.update, [(name, keys, values)])
            return
        self._updates.append((name, keys, values))
        if not self.prefetchers or len(self._updates) >= MAX_HELD_UPDATES:
            self.flush()

    def flush(self) -> None:
        if self._updates:
            for shard, updates in enumerate(self.take_updates()):
                if updates:
                    self.send(shard, Shard.update, updates)

    def take_updates(self) -> list[list[Update]]:
        """The waiting updates by shard. A key of a shard that no longer exists is stale on the last."""
        waiting, self._updates = self._updates, []
        if len(self.handles) == 1 and len(waiting) <= 1:
            return [waiting]
        routed: list[list[Update]] = [[] for _ in self.handles]
        for name in dict.fromkeys(update[0] for update in waiting):
            keys = np.concatenate([update[1] for update in waiting if update[0] == name])
            values = np.concatenate([update[2] for update in waiting if update[0] == name])
            for shard, mine in self.route(keys).items():
                routed[shard].append((name, keys[mine], values[mine]))
        return routed

    def route(self, keys: np.ndarray) -> dict[int, np.ndarray]:
        """For each shard that some of the keys belong to, their indices."""
        owners = np.minimum(shard_of(keys), len(self.handles) - 1)
        return {int(shard): np.flatnonzero(owners == shard) for shard in np.flatnonzero(np.bincount(owners))}
