"""Storing an outside actor's steps exactly once, through lost answers, lost shards and a run that is killed.

An actor numbers its steps. A shard keeps, with the rows, how far it has stored each actor's, and its journal writes
both together. An actor sends on only once it is told that its steps are in the journal, so what the shards hold of
its steps has no gaps, and the highest of their counts says where it ends.
"""

import time
import zlib
from collections.abc import Callable, Collection, Sequence

import numpy as np

from distreplay.core.errors import ActorLost, RunError
from distreplay.core.rpc import ActorHandle
from distreplay.replay.encode import first_priority
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block, join
from distreplay.replay.storage.repeats import StepRange
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ingest.messages import Arrival

JOURNAL_SECONDS, POLL_SECONDS = 10.0, 0.03
MAX_ACTORS = 10_000  # names over a run's life, as the shards keep a count for each


class TooManyActors(RunError):
    """A new name, past `MAX_ACTORS`."""


class Delivery:
    """One request's way into the shards. Its methods raise `ActorLost` if a shard is lost meanwhile.

    `hurry` is called while it waits for the journal.
    """

    def __init__(
        self, plan: BufferPlan, shards: Sequence[ActorHandle[Shard]], actor: str, hurry: Callable[[], None]
    ) -> None:
        self._plan = plan
        self._stores = shards
        self._shards = shards[: plan.shards]  # without the store of a dataset's demonstrations
        self._actor = actor
        self._hurry = hurry
        answers = [shard.call(Shard.outside_steps, actor).result() for shard in self._shards]
        self._counts = [count for count, _ in answers]
        if not any(self._counts) and max(actors for _, actors in answers) >= MAX_ACTORS:
            raise TooManyActors(f"The run has had steps under {MAX_ACTORS:,} names, which is its limit.")
        self.found = max(self._counts)  # the actor's steps that were stored before this request

    def store(self, arrivals: list[Arrival]) -> int:
        """Store what is new, and wait for the journal. Returns how many of the actor's steps are then safe."""
        if arrivals[0].first < self.found:  # a repeat, whose first answer was lost
            self._await_journal(self._shards[self._counts.index(self.found)])
            return self.found
        # Earlier pieces go first, so that an episode whose last piece counts as stored is set aside in every shard.
        if taken_back := {arrival.taken_back for arrival in arrivals if arrival.taken_back}:
            self.set_aside(taken_back)
        aside = taken_back | {arrival.spoiled.id for arrival in arrivals if arrival.spoiled}
        # A repeat goes to the same shard, which drops it, should the first try have been only slow.
        steps = StepRange(self._actor, arrivals[0].first, arrivals[-1].stop)
        shard = self._shards[zlib.crc32(f"{steps.actor} {steps.first}".encode()) % len(self._shards)]
        stored = shard.call(Shard.push_outside, self._block(arrivals), steps, aside).result()
        self._await_journal(shard)
        return stored

    def set_aside(self, episodes: Collection[int]) -> int:
        """Set episodes aside in every store, and wait for the journal. Returns how many steps they have there."""
        held = [store.call(Shard.set_aside, episodes).result() for store in self._stores]
        for store, steps in zip(self._stores, held, strict=True):
            if steps:
                self._await_journal(store)
        return sum(held)

    def _block(self, arrivals: list[Arrival]) -> Block:
        block = arrivals[0].block if len(arrivals) == 1 else join([arrival.block for arrival in arrivals])
        if not (names := self._plan.spec.priorities):
            return block
        maxima = [store.call(Shard.max_priorities).result() for store in self._stores]
        priorities = {name: np.full(len(block.rows), first_priority(name, maxima)) for name in names}
        return block._replace(priorities=priorities)

    def _await_journal(self, shard: ActorHandle[Shard]) -> None:
        deadline = time.monotonic() + JOURNAL_SECONDS
        receipt = shard.call(Shard.receipt).result()
        head = receipt.head
        while receipt.durable < head:
            if time.monotonic() > deadline:
                raise ActorLost(f"The journal has not written the steps: {receipt.problem or 'its store is slow'}.")
            self._hurry()
            time.sleep(POLL_SECONDS)
            receipt = shard.call(Shard.receipt).result()
