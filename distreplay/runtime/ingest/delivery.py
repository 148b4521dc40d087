"""Storing outside actors' steps exactly once, through lost answers, missing shards and a run that is killed.

An actor numbers its steps. A shard keeps, with the rows, how far it has stored each actor's, and its journal writes
both together. An actor sends on only once it is told that its steps are in the journal, so what the shards hold of
its steps has no gaps, and the highest of their ends says where it stops.

Ingest alone sends such steps, so it knows the ends of a missing shard too, and gives new messages to the others. Only
a message that was on its way to that shard is in doubt. It waits until the shard answers, or is given up: then the
driver reads the ends from the shard's log, which is all that will come back.

An episode that is taken back may have pieces in a missing shard. Another shard notes its id in the journal. The
missing one is told when it is back, and a load applies such ids to all shards.
"""

import contextlib
import threading
import time
import zlib
from collections.abc import Callable, Collection, Mapping

import numpy as np

from distreplay.core.errors import ActorLost, RunError
from distreplay.core.rpc import ActorHandle
from distreplay.replay.encode import first_priority
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block, join
from distreplay.replay.storage.repeats import PushId
from distreplay.replay.storage.shard import Shard
from distreplay.runtime.ingest.messages import Arrival
from distreplay.runtime.ingest.shard_link import CALL_SECONDS, POLL_SECONDS, ShardLink

PATIENCE_SECONDS = 1.0  # for a shard's answer, while another has given its own
MAX_ACTORS = 10_000  # names over a run's life, as the shards keep a count for each


class TooManyActors(RunError):
    """A new name, past `MAX_ACTORS`."""


class Delivery:
    """Any threads may use it, with one call at a time for each actor. `ActorLost` means: try again later.

    `life` counts the ingest actors before this one. `hurry` is called while it waits for the journal.
    """

    def __init__(self, plan: BufferPlan, life: int = 0, hurry: Callable[[], None] = lambda: None) -> None:
        self._plan = plan
        self._life = life
        self._hurry = hurry
        self._links = [ShardLink() for _ in range(plan.stores)]  # the shards, and any store of demonstrations
        self._owed: list[set[int]] = [set() for _ in self._links]  # the episodes that each has yet to set aside
        self._owing = threading.Lock()

    def set_shard(self, shard: int, handle: ActorHandle[Shard]) -> None:
        self._replace(shard, ShardLink(handle, self._life))

    def lose_shard(self, shard: int, ends: Mapping[str, int]) -> None:
        """Note that a shard is gone, and where each actor's steps end in its log."""
        self._replace(shard, ShardLink(ends=ends))

    def close(self) -> None:
        for link in self._links:
            link.closed = True

    def awaited_shards(self) -> list[int]:
        return [shard for shard, link in enumerate(self._links) if link.in_doubt]

    def store(self, actor: str, arrivals: list[Arrival]) -> int:
        """Store what is new, and wait for the journal. Returns how many of the actor's steps are then safe."""
        first = arrivals[0].first
        links = list(self._links)
        answering = self._answering(links)
        end, holder = self._find_end(actor, links[: self._plan.shards], answering)
        if first < end:  # a repeat, whose first answer was lost
            holder.in_doubt.add(actor)  # as the journal may lack them
            holder.await_journal(self._hurry)
        else:
            end = arrivals[-1].stop
            holder = self._push(actor, arrivals, links, answering)
        holder.in_doubt.discard(actor)
        return end

    def set_aside(self, episodes: Collection[int]) -> int:
        """Set episodes aside, and wait for the journal. Returns how many steps they have in the shards that answer."""
        links = list(self._links)
        return self._set_aside(episodes, links, self._answering(links))

    def owes(self) -> bool:
        """Whether `catch_up` has work. A shard that is new is owed what the others have set aside, and the reverse."""
        for shard, link in enumerate(self._links):
            episodes = link.take_greeting()
            self._owe(episodes, [other for other in range(len(self._links)) if other != shard])
        return any(self._owed)

    def catch_up(self) -> None:
        """Have the shards that are back set aside what was taken back meanwhile."""
        for shard, link in enumerate(self._links):
            with self._owing:
                episodes = set(self._owed[shard])
            if not episodes or not link.answers(link.ping(), PATIENCE_SECONDS):
                continue
            with contextlib.suppress(RunError):
                if link.call(Shard.set_aside, episodes):
                    link.await_journal(self._hurry)
                with self._owing:
                    self._owed[shard] -= episodes

    def _replace(self, shard: int, link: ShardLink) -> None:
        earlier = self._links[shard]
        earlier.closed = True
        link.maxima = earlier.maxima
        self._links[shard] = link

    def _answering(self, links: list[ShardLink]) -> list[ShardLink]:
        """The stores that answer now, of which at least one takes steps. They may all be slow."""
        pings = {link: link.ping() for link in links}
        shards = links[: self._plan.shards]
        deadline = time.monotonic() + CALL_SECONDS
        while True:
            answering = [link for link in links if link.answers(pings[link], PATIENCE_SECONDS)]
            if any(link in answering for link in shards):
                return answering
            if time.monotonic() > deadline or all(link.closed or not pings[link] for link in shards):
                raise ActorLost("No shard answers.")
            time.sleep(POLL_SECONDS)

    def _find_end(self, actor: str, shards: list[ShardLink], answering: list[ShardLink]) -> tuple[int, ShardLink]:
        """Return where the actor's stored steps end, and the shard that has the last of them."""
        ends = []
        names = 0
        for link in shards:
            if link.ends is None or actor in link.in_doubt:
                link.in_doubt.add(actor)
                if link not in answering:
                    raise ActorLost("The steps may be in a shard that does not answer.")
                link.resolve(actor)
            assert link.ends is not None
            ends.append(link.ends.get(actor, 0))
            names = max(names, len(link.ends))
        if not any(ends) and names >= MAX_ACTORS:
            raise TooManyActors(f"The run has had steps under {MAX_ACTORS:,} names, which is its limit.")
        return max(ends), shards[ends.index(max(ends))]

    def _push(
        self, actor: str, arrivals: list[Arrival], links: list[ShardLink], answering: list[ShardLink]
    ) -> ShardLink:
        """Give new steps to a shard that answers, and wait for the journal. Returns that shard."""
        first = arrivals[0].first
        stop = arrivals[-1].stop
        # Earlier pieces go first, so that an episode whose last piece counts as stored is set aside in every shard.
        if taken_back := {arrival.taken_back for arrival in arrivals if arrival.taken_back}:
            self._set_aside(taken_back, links, answering)
        aside = taken_back | {arrival.spoiled.id for arrival in arrivals if arrival.spoiled}
        block = self._block(arrivals, links)
        shards = [link for link in links[: self._plan.shards] if link in answering]
        shard = shards[zlib.crc32(f"{actor} {first}".encode()) % len(shards)]
        shard.in_doubt.add(actor)
        shard.call(Shard.push, block, PushId(actor, first, first, stop - first, self._life), aside)
        shard.note_end(actor, stop)
        shard.await_journal(self._hurry)
        return shard

    def _set_aside(self, episodes: Collection[int], links: list[ShardLink], answering: list[ShardLink]) -> int:
        missing = [shard for shard, link in enumerate(links) if link not in answering]
        self._owe(episodes, missing)
        held = [link.call(Shard.set_aside, episodes, journal_anyway=bool(missing)) for link in answering]
        for link, steps in zip(answering, held, strict=True):
            if steps or missing:
                link.await_journal(self._hurry)
        return sum(held)

    def _owe(self, episodes: Collection[int], shards: list[int]) -> None:
        with self._owing:
            for shard in shards:
                self._owed[shard].update(episodes)

    def _block(self, arrivals: list[Arrival], links: list[ShardLink]) -> Block:
        block = arrivals[0].block if len(arrivals) == 1 else join([arrival.block for arrival in arrivals])
        if not (names := self._plan.spec.priorities):
            return block
        maxima = [link.maxima for link in links]
        priorities = {name: np.full(len(block.rows), first_priority(name, maxima)) for name in names}
        return block._replace(priorities=priorities)
