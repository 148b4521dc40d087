"""Telling a push that a shard has stored already from a new one, so that a sender may repeat itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from distreplay.core.errors import ActorLost


class PushId(NamedTuple):
    """Identifies a push, so that a shard stores it once however often it is sent.

    A worker numbers its pushes to each shard. An outside actor numbers its steps, and has one push under way at a
    time: that of its steps 40 to 46 has the number 40, the floor 40 and the size 7.
    """

    sender: int | str  # a number that a process drew, or an outside actor's name
    number: int
    floor: int  # all of the sender's numbers below this one were acknowledged
    size: int = 1  # how many numbers it takes up. One of several must be at its floor.
    ingest_life: int | None = None  # of the ingest actor that passes it on


class Repeats:
    """The pushes that one shard has stored. For each sender: all numbers below a floor, and a set of later ones."""

    def __init__(self) -> None:
        self._pushes: dict[int | str, tuple[int, set[int]]] = {}
        self._ingest_life = 0

    def has(self, push: PushId) -> bool:
        if push.ingest_life is not None and push.ingest_life < self._ingest_life:
            raise ActorLost("The push is from an ingest actor that has been replaced.")
        floor, seen = self._pushes.get(push.sender, (0, set()))
        return push.number < floor or push.number in seen

    def record(self, push: PushId) -> None:
        """Note a new push as stored. Pushes that come in order only raise the floor."""
        floor, seen = self._pushes.get(push.sender, (0, set()))
        if push.floor > floor:  # they went to other shards, or this one came from a checkpoint that lacks them
            floor = push.floor
            seen = {number for number in seen if number >= floor}
        if push.number == floor:
            floor += push.size
        else:
            seen.add(push.number)
        while floor in seen:
            seen.remove(floor)
            floor += 1
        self._pushes[push.sender] = floor, seen

    def hand_over(self, ingest_life: int) -> None:
        """Refuse the pushes of earlier ingest actors from now on, as some may still be on their way."""
        self._ingest_life = max(self._ingest_life, ingest_life)

    def outside_ends(self) -> dict[str, int]:
        """For each outside actor, where the last of its steps that are here ends."""
        return {sender: floor for sender, (floor, _) in self._pushes.items() if isinstance(sender, str)}

    def state(self) -> dict[str, Any]:
        """Return its entries of a shard's snapshot, as JSON values. Only the senders in `outside` outlive a run."""
        pushes = [
            [sender, floor, sorted(seen)] for sender, (floor, seen) in self._pushes.items() if isinstance(sender, int)
        ]
        return {"pushes": pushes, "outside": self.outside_ends()}

    def load_state(self, snapshot: Mapping[str, Any]) -> None:
        self._pushes = {sender: (floor, set(seen)) for sender, floor, seen in snapshot.get("pushes", ())}
        self._pushes |= {actor: (end, set()) for actor, end in snapshot.get("outside", {}).items()}
