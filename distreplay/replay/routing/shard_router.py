"""One process's traffic with the shards: calls, pushes that are stored exactly once, and priority updates."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, NoReturn, TypeVar

import numpy as np

from distreplay.core.errors import ActorLost, DiskFull, RunError
from distreplay.core.rpc import ActorHandle, P, T
from distreplay.replay.routing.outbox import MAX_PUSH_BYTES, MAX_PUSHES, Call, Outbox
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.store import shard_of
from distreplay.replay.storage.storing import PriorityUpdate, Receipt

MAX_HELD_PUSHES = 1024  # in this process, while no shard is up
MAX_HELD_BYTES = 64_000_000  # of those
MAX_KEPT_BYTES = 64_000_000  # that shards have stored, and their journal has yet to write
MAX_HELD_UPDATES = 512
RETRY_SECONDS = 1.0  # a shard that failed a call is left alone for this long
PATIENCE_SECONDS = 1.0  # the longest that a supervised router waits for a shard
POLL_SECONDS = 0.02  # between questions to a shard whose journal is being waited for
COMPLAIN_SECONDS = 5.0  # of waiting for the journal, after which an unsupervised router says why

Default = TypeVar("Default")

log = logging.getLogger(__name__)
# At DEBUG, one record for each push that a shard acknowledged, with `shard` and `rows`.
receipts = logging.getLogger("distreplay.receipts")


class _Away:
    """Stands in for the handle of a shard that is being replaced."""

    remote = True

    def call(self, *args: object, **kwargs: object) -> NoReturn:
        raise ActorLost("The shard is being replaced.")


class ShardRouter:
    """Talks to the shards of one buffer. The first `shards` handles share its capacity; one more holds demonstrations.

    An unsupervised router waits for every answer, and raises if a shard is lost. A `supervised` one works around a
    shard that is lost or away (its handle is None), and stops waiting after `PATIENCE_SECONDS` so that its owner can
    take a call to `set_shard`. It never gives up on a silent shard by itself, as that may only be slow.
    """

    def __init__(self, handles: Sequence[ActorHandle[Shard] | None], shards: int, supervised: bool = False) -> None:
        self.handles: list[ActorHandle[Shard]] = [handle or _Away() for handle in handles]
        self.shards = shards
        self.supervised = supervised
        self.remote = any(handle.remote for handle in self.handles)
        self.demos = shards if len(handles) > shards else None
        self.lock = threading.RLock()  # held by whoever uses the router, so that threads may share a buffer
        self.turn = 0  # the shard that gets the next push
        self.prefetchers = 0  # while there are any, updates wait to travel with their next request
        self._sender = secrets.randbits(62)
        self._outboxes = [Outbox() for _ in handles]
        self._updates: list[PriorityUpdate] = []
        self._retry_at = {shard: math.inf for shard, handle in enumerate(handles) if handle is None}
        self._maxima: list[dict[str, float]] = [{} for _ in handles]  # the last that each shard gave
        self._late_maxima: list[Call[dict[str, float]] | None] = []

    def is_up(self, shard: int) -> bool:
        return shard not in self._retry_at or time.monotonic() >= self._retry_at[shard]

    def any_up(self) -> bool:
        """Return whether any shard is up, apart from that of the demonstrations."""
        return any(map(self.is_up, range(self.shards)))

    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None:
        """Mark a shard as away, or give its new handle. What it has not acknowledged is sent again. Never waits."""
        self.handles[shard] = handle or _Away()
        self._retry_at[shard] = 0.0 if handle else math.inf
        self._outboxes[shard].start_over()
        self._exchange()

    def disconnect(self, closed: ActorHandle[Shard]) -> None:
        """Drop all that is unsent, and send every later call to `closed`."""
        self.handles = [closed] * len(self.handles)
        self._updates = []
        self._outboxes = [Outbox() for _ in self.handles]

    def send(
        self, shard: int, method: Callable[Concatenate[Shard, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[T] | None:
        """Call a shard without waiting for it. Returns None if it is not up."""
        handle = self.handles[shard]
        return Call(shard, handle, handle.call(method, *args, **kwargs)) if self.is_up(shard) else None

    def broadcast(
        self, method: Callable[Concatenate[Shard, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[T] | None]:
        """Send a call to every shard, after the priority updates that are waiting."""
        self.flush()
        return [self.send(shard, method, *args, **kwargs) for shard in range(len(self.handles))]

    def wait(self, calls: Iterable[Call[T] | None], timeout: float) -> bool:
        """Return whether `receive` would return at once for all the calls, waiting up to `timeout` seconds."""
        if not self.remote:
            return True
        deadline = time.monotonic() + timeout
        replies = (call.reply for call in calls if call and call.handle is self.handles[call.shard])
        return all(reply.wait(max(deadline - time.monotonic(), 0)) for reply in replies)

    def receive(self, call: Call[T] | None, default: Default) -> T | Default:
        """Wait for a call's answer. Returns `default` if the shard is lost, or its handle has changed since."""
        if call is None or call.handle is not self.handles[call.shard]:
            return default
        try:
            return call.reply.result()
        except ActorLost:
            if not self.supervised:
                raise
            self._retry_at[call.shard] = time.monotonic() + RETRY_SECONDS
            return default

    def receive_all(self, calls: Iterable[Call[T] | None], default: Default) -> list[T | Default]:
        return [self.receive(call, default) for call in calls]

    def ask(self, method: Callable[Concatenate[Shard, P], T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Call every shard and return the answers. A supervised router leaves out those that do not come in time."""
        calls = self.broadcast(method, *args, **kwargs)
        if self.supervised and not self.wait(calls, PATIENCE_SECONDS):
            calls = [call for call in calls if self.wait([call], 0)]
        return [answer for answer in self.receive_all(calls, None) if answer is not None]

    def max_priorities(self) -> list[dict[str, float]]:
        """Return each shard's largest priorities by name. For a shard that is late, they are the last that it gave."""
        # A late question is neither repeated nor waited for again, or a silent shard would hold up every add.
        calls = self._late_maxima or self.broadcast(Shard.max_priorities)
        on_time = not self.supervised or self.wait(calls, 0 if self._late_maxima else PATIENCE_SECONDS)
        self._late_maxima = [] if on_time else calls
        for shard, call in enumerate(calls):
            if on_time or self.wait([call], 0):
                self._maxima[shard] = self.receive(call, self._maxima[shard])
        return self._maxima

    def next_shard(self) -> int:
        """Return the shard whose turn it is to get a push. One that is not up is skipped while another is."""
        shard = self.turn
        if not self.is_up(shard):
            shard = next(filter(self.is_up, ((shard + i) % self.shards for i in range(self.shards))), shard)
        self.turn = (shard + 1) % self.shards
        return shard

    def push(self, shard: int, block: Block) -> None:
        """Send a block to a shard. A supervised router never waits here: its owner must watch `backlogged`."""
        self.flush()
        if not self.remote and not self._outboxes[shard].pending:
            try:
                self.handles[shard].call(Shard.push, block)
                return
            except DiskFull:
                if not self.supervised:
                    raise
        self._outboxes[shard].add(block)
        if self.supervised:
            self._exchange()
        else:
            self.settle()

    @property
    def backlogged(self) -> bool:
        """Whether so many pushes are unacknowledged that the caller should `settle` before it makes more."""
        return self._shards_lag() or self._kept_bytes() > MAX_KEPT_BYTES or self.refusal is not None

    @property
    def refusal(self) -> str | None:
        """Why a shard's disk takes no pushes, if one does not."""
        return next((box.refusal for box in self._outboxes if box.refusal), None)

    def held_rows(self) -> list[np.ndarray]:
        """Return the rows of each push that is waiting for a shard that is not up, or for its disk."""
        away = (box for shard, box in enumerate(self._outboxes) if box.refusal or not self.is_up(shard))
        return [push.block.rows for box in away for push in box.pending]

    def settle(self, everything: bool = False, durable: bool = True) -> int:
        """Collect acknowledgements and send what is due. Returns how many pushes are still unacknowledged.

        It waits while the router is `backlogged`, or for `everything`, but never for a shard that is away. Without
        `durable`, it waits for the shards and not for their journal.
        """
        began = time.monotonic()
        complained = self.supervised  # a run's driver says why its workers wait

        def left() -> float | None:
            return max(began + PATIENCE_SECONDS - time.monotonic(), 0) if self.supervised else None

        self._exchange()
        while everything or self.backlogged:
            if sending := [box for box in self._outboxes if box.calls]:
                if not min(sending, key=lambda box: box.pending[0].sent_at).calls[0].reply.wait(left()):
                    break
            elif self.refusal and left() != 0:
                if not complained:
                    complained = True
                    log.warning("%s Waiting for room.", self.refusal)
                time.sleep(POLL_SECONDS)
            elif durable and (everything or self._kept_bytes() > MAX_KEPT_BYTES) and left() != 0 and self._poll():
                if not self.supervised and (failed := [box for box in self._outboxes if box.kept and box.lasting]):
                    raise RunError(f"The journal cannot write the newest steps: {failed[0].problem}")
                time.sleep(POLL_SECONDS)
                if not complained and time.monotonic() - began > COMPLAIN_SECONDS:
                    complained = True
                    problems = (box.problem for box in self._outboxes if box.problem)
                    log.warning("Waiting for the journal: %s.", next(problems, "its store is slow"))
            else:
                break
            self._exchange()
        return sum(map(len, self._outboxes))

    def await_journal(self) -> None:
        """Wait until any journal has all that the shards hold now, whoever sent it."""
        for handle in self.handles:
            receipt = handle.call(Shard.receipt).result()
            head = receipt.head
            while receipt.durable < head:
                if receipt.problem:
                    raise RunError(f"The journal cannot write the change, and keeps trying: {receipt.problem}")
                time.sleep(POLL_SECONDS)
                receipt = handle.call(Shard.receipt).result()

    def _shards_lag(self) -> bool:
        boxes = self._outboxes
        most = MAX_HELD_PUSHES
        most_bytes = MAX_HELD_BYTES
        if self.any_up():
            boxes = [box for shard, box in enumerate(boxes) if self.is_up(shard)]
            most = MAX_PUSHES
            most_bytes = MAX_PUSH_BYTES
        count = sum(len(box.pending) for box in boxes)
        return count > most or (count > 1 and sum(box.pending_bytes for box in boxes) > most_bytes)

    def _kept_bytes(self) -> int:
        return sum(box.kept_bytes for box in self._outboxes)

    def _poll(self) -> bool:
        """Ask the shards that pushes are kept for how far their journal is. Returns whether any is being asked."""
        for shard, box in enumerate(self._outboxes):
            if box.kept and not box.poll:
                box.poll = self.send(shard, Shard.receipt)
        return any(box.poll for box in self._outboxes)

    def _exchange(self) -> None:
        """Take in the receipts that have come, and send the pushes that there is room for."""
        for shard, box in enumerate(self._outboxes):
            try:
                self._exchange_with(shard, box)
            except DiskFull as error:
                box.refused(str(error))

    def _exchange_with(self, shard: int, box: Outbox) -> None:
        while box.calls and box.calls[0].reply.wait(0):
            if receipt := self.receive(box.calls[0], None):
                box.stored(receipt)
            self._take_receipt(shard, receipt)
        if box.poll and box.poll.reply.wait(0):
            poll = box.poll
            box.poll = None
            self._take_receipt(shard, self.receive(poll, None))
        while due := box.next_to_send():
            if (call := self.send(shard, Shard.push, due.block, box.identify(self._sender, due))) is None:
                break
            due.sent_at = time.monotonic()
            box.calls.append(call)

    def _take_receipt(self, shard: int, receipt: Receipt | None) -> None:
        """Let go of what a receipt acknowledges. With None, the shard is lost, and all must be sent again."""
        if receipt is None:
            self._outboxes[shard].start_over()
            return
        for push in self._outboxes[shard].release(receipt):
            rows = push.block.rows
            receipts.debug("Shard %d acknowledged %d rows.", shard, len(rows), extra={"shard": shard, "rows": rows})

    def update(self, name: str, keys: np.ndarray, values: np.ndarray) -> None:
        """Set priorities. While batches are being prefetched, they travel with the next request."""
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

    def take_updates(self) -> list[list[PriorityUpdate]]:
        """Remove the waiting updates and return them by shard."""
        waiting = self._updates
        self._updates = []
        if len(self.handles) == 1 and len(waiting) <= 1:
            return [waiting]
        routed: list[list[PriorityUpdate]] = [[] for _ in self.handles]
        for name in dict.fromkeys(update[0] for update in waiting):
            keys = np.concatenate([update[1] for update in waiting if update[0] == name])
            values = np.concatenate([update[2] for update in waiting if update[0] == name])
            for shard, mine in self.route(keys).items():
                routed[shard].append((name, keys[mine], values[mine]))
        return routed

    def route(self, keys: np.ndarray) -> dict[int, np.ndarray]:
        """Group the indices of `keys` by shard. Keys of no present shard go to the last, which finds them stale."""
        owners = np.minimum(shard_of(keys), len(self.handles) - 1)
        return {int(shard): np.flatnonzero(owners == shard) for shard in np.flatnonzero(np.bincount(owners))}
