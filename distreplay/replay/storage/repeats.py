"""Telling a push that a shard has stored already from a new one, so that a sender may repeat itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class PushId(NamedTuple):
    """Identifies a push, so that a shard stores it once however often it is sent."""

    sender: int
    number: int  # counts the sender's pushes to this shard
    floor: int  # all of them below this number were acknowledged


class StepRange(NamedTuple):
    """Which of an outside actor's steps a block holds, by the actor's own count."""

    actor: str
    first: int
    stop: int


class Repeats:
    """The pushes that one shard has stored. For each sender: all numbers below a floor, and a set of later ones."""

    def __init__(self) -> None:
        self._pushes: dict[int, tuple[int, set[int]]] = {}
        self.outside: dict[str, int] = {}  # by outside actor: where the last of its steps that are here ends

    def has(self, push: PushId) -> bool:
        floor, seen = self._pushes.get(push.sender, (0, set()))
        return push.number < floor or push.number in seen

    def record(self, push: PushId) -> None:
        """Note a new push as stored. Pushes that come in order only raise the floor."""
        floor, seen = self._pushes.get(push.sender, (0, set()))
        if push.floor > floor:  # this shard came from a checkpoint that lacks some acknowledged pushes
            floor = push.floor
            seen = {number for number in seen if number >= floor}
        seen.add(push.number)
        while floor in seen:
            seen.remove(floor)
            floor += 1
        self._pushes[push.sender] = floor, seen

    def state(self) -> dict[str, Any]:
        """Return its entries of a shard's snapshot, as JSON values."""
        pushes = [[sender, floor, sorted(seen)] for sender, (floor, seen) in self._pushes.items()]
        return {"pushes": pushes, "outside": dict(self.outside)}

    def load_state(self, snapshot: Mapping[str, Any]) -> None:
        self._pushes = {sender: (floor, set(seen)) for sender, floor, seen in snapshot.get("pushes", ())}
        self.outside = dict(snapshot.get("outside", {}))
