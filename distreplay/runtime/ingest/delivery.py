"""Storing an outside actor's steps exactly once, through lost answers, lost shards and a run that is killed.

An actor numbers its steps. A shard keeps, with the rows, how far it has stored each actor's, and its journal writes
both together. An actor sends on only once it is told that its steps are in the journal, so what the shards hold of
its steps has no gaps, and the highest of their counts says where it ends.
"""

import time
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from distreplay.errors import ActorLost, RunError
from distreplay.replay.encode import with_priorities
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.shard import Shard, StepRange
from distreplay.rpc import ActorHandle
from distreplay.runtime.ingest.messages import Arrival

JOURNAL_SECONDS, POLL_SECONDS = 10.0, 0.03
MAX_ACTORS = 10_000  # names over a run's life, as the shards keep a count for each


class TooManyActors(RunError):
    """A new name, past `MAX_ACTORS`."""


class Delivery:
    """One message's way into the shards. Its methods raise `ActorLost` if a shard is lost meanwhile."""

    def __init__(self, plan: BufferPlan, shards: Sequence[ActorHandle[Shard]], actor: str) -> None:
        self._plan, self._shards, self._actor = plan, shards, actor
        answers = [shard.call(Shard.outside_steps, actor).result() for shard in shards]
        self._counts = [count for count, _ in answers]
        if not any(self._counts) and max(actors for _, actors in answers) >= MAX_ACTORS:
            raise TooManyActors(f"The run has had steps under {MAX_ACTORS:,} names, which is its limit.")
        self.found = max(self._counts[: plan.shards])  # the actor's steps that were stored before this message

    def store(self, arrivals: list[Arrival], hurry: Callable[[], None]) -> int:
        """Store what is new, and wait for the journal. Returns how many of the actor's steps are then safe."""
        plan, counts = self._plan, self._counts
        if arrivals[0].first < self.found:  # a repeat, whose first answer was lost
            self._await_journal(counts.index(self.found), hurry)
            return self.found
        # The copies go first, so that steps which count as stored have theirs.
        copied = counts[-1] if plan.stores > plan.shards else 0
        if shown := [arrival for arrival in arrivals if arrival.demonstrations and arrival.first >= copied]:
            steps = StepRange(self._actor, shown[0].first, shown[-1].stop, copies=True)
            self._push(plan.shards, [rows for arrival in shown for rows in arrival.demonstrations], steps)
        if any(arrival.demonstrations for arrival in arrivals):
            self._await_journal(plan.shards, hurry)
        # A repeat goes to the same shard, which drops it, should the first try have been only slow.
        steps = StepRange(self._actor, arrivals[0].first, arrivals[-1].stop)
        shard = zlib.crc32(f"{steps.actor} {steps.first}".encode()) % plan.shards
        stored = self._push(shard, [arrival.rows for arrival in arrivals], steps)
        self._await_journal(shard, hurry)
        return stored

    def _push(self, shard: int, packed: list[np.ndarray], steps: StepRange) -> int:
        def maxima() -> list[dict[str, float]]:
            return [handle.call(Shard.max_priorities).result() for handle in self._shards]

        block = self._plan.layout.pack(with_priorities(self._plan.spec, packed, [None] * len(packed), maxima))
        return self._shards[shard].call(Shard.push_outside, block, steps).result()

    def _await_journal(self, shard: int, hurry: Callable[[], None]) -> None:
        handle, deadline = self._shards[shard], time.monotonic() + JOURNAL_SECONDS
        head = (receipt := handle.call(Shard.receipt).result()).head
        while receipt.durable < head:
            if time.monotonic() > deadline:
                raise ActorLost(f"The journal has not written the steps: {receipt.problem or 'its store is slow'}.")
            hurry()
            time.sleep(POLL_SECONDS)
            receipt = handle.call(Shard.receipt).result()
