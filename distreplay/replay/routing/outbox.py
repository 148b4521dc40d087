"""What a sender keeps of its pushes to one shard, until the shard has acknowledged them."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Generic

from distreplay.core.rpc import ActorHandle, Reply, T
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.repeats import PushId
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.storing import Receipt

MAX_PUSHES = 16  # in flight; Ray's object store holds them meanwhile
MAX_PUSH_BYTES = 16_000_000  # of those
OVERHEAD_BYTES = 1000  # about what a kept push takes beside its rows
REFUSED_SECONDS = 0.25  # after which a push that found the shard's disk full is sent again


@dataclass(slots=True)
class Call(Generic[T]):
    """A call that was sent to a shard, with the handle that it went through."""

    shard: int
    handle: ActorHandle[Shard]
    reply: Reply[T]


@dataclass(slots=True)
class Push:
    number: int
    block: Block
    sent_at: float = 0.0
    head: int = 0  # of the shard, once that had stored it


class Outbox:
    """A push is *pending* until the shard has stored it, and then *kept* until the shard's journal has it."""

    def __init__(self) -> None:
        self.pending: deque[Push] = deque()
        self.calls: deque[Call[Receipt]] = deque()  # of the oldest pending pushes, which are in flight
        self.kept: deque[Push] = deque()
        self.pending_bytes = self.kept_bytes = 0
        self.poll: Call[Receipt] | None = None  # a question to the shard about how far its journal is
        self.problem: str | None = None  # why that cannot write
        self.lasting = False  # whether waiting will not mend that
        self.refusal: str | None = None  # why the shard's own disk does not take the oldest pending push
        self._count = 0
        self._refused_at = 0.0

    def __len__(self) -> int:
        return len(self.pending) + len(self.kept)

    def add(self, block: Block) -> None:
        self.pending.append(Push(self._count, block))
        self._count = self._count + 1
        self.pending_bytes = self.pending_bytes + block.nbytes

    def next_to_send(self) -> Push | None:
        """Return the oldest push that is not in flight, if there is one and the shard has room for it."""
        if len(self.calls) >= min(len(self.pending), MAX_PUSHES):
            return None
        if self.refusal and (self.calls or time.monotonic() < self._refused_at + REFUSED_SECONDS):
            return None
        in_flight = sum(self.pending[i].block.nbytes for i in range(len(self.calls)))
        return self.pending[len(self.calls)] if in_flight <= MAX_PUSH_BYTES else None

    def identify(self, sender: int, push: Push) -> PushId:
        return PushId(sender, push.number, (self.kept or self.pending)[0].number)

    def stored(self, receipt: Receipt) -> None:
        """Take the answer to the oldest call."""
        push = self.pending.popleft()
        _ = self.calls.popleft()
        push.head = receipt.head
        self.refusal = None
        self.kept.append(push)
        self.pending_bytes -= push.block.nbytes
        self.kept_bytes += push.block.nbytes + OVERHEAD_BYTES

    def refused(self, why: str) -> None:
        """Make the pending pushes due again, after a pause. The shard drops those of them that it has stored."""
        self.refusal = why
        self._refused_at = time.monotonic()
        self.calls.clear()

    def release(self, receipt: Receipt) -> list[Push]:
        """Let go of the pushes that a receipt acknowledges, and return them."""
        self.problem = receipt.problem
        self.lasting = receipt.lasting
        done = []
        while self.kept and self.kept[0].head <= receipt.durable:
            done.append(self.kept.popleft())
            self.kept_bytes -= done[-1].block.nbytes + OVERHEAD_BYTES
        return done

    def start_over(self) -> None:
        """Make all pushes due again, as the shard may have lost any of them."""
        self.pending_bytes += sum(push.block.nbytes for push in self.kept)
        self.pending = self.kept + self.pending
        self.kept = deque()
        self.kept_bytes = 0
        self.calls.clear()
        self.poll = self.problem = self.refusal = None
        self.lasting = False
