"""The ids of outside actors' episodes. They follow from the actor's own count, so a repeat gets the same one."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any


def outside_id(actor: str, step: int) -> int:
    """Return the id of the episode that begins at one of an actor's steps. It is negative, and a worker's are not."""
    digest = hashlib.blake2b(f"{actor} {step}".encode(), digest_size=8).digest()
    return -(int.from_bytes(digest) // 4 + 1)


def outside_only(episodes: Iterable[int]) -> list[int]:
    return [episode for episode in episodes if episode < 0]


def outside_steps(entries: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Return where each actor's steps end, by the entries of all shards."""
    ends: dict[str, int] = {}
    for entry in entries:
        for actor, end in entry["outside"].items():
            ends[actor] = max(end, ends.get(actor, 0))
    return ends
