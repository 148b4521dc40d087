"""Keeping a person's steps past their turn to be evicted.

A segment is *helped* if it has a step that a person took. When a write would evict one, it moves to the head of the
ring, and other rows go in its place. Helped segments keep up to half of a store that way, and so need no more memory.
"""

from collections.abc import Iterator

import numpy as np

from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import AHEAD, BEHIND
from distreplay.replay.storage.pool import Pool
from distreplay.replay.storage.store import Store


def segments_to_keep(store: Store, block: Block) -> Iterator[range]:
    """Yield the positions of each segment to move before `block` is written. Move it before asking for the next."""
    if not (store.person and store.capacity and _is_threatened(store, store.person, block)):
        return
    segments = _helped_segments(store, store.person)
    rows = min(store.head - store.tail + len(block.rows), store.capacity)
    room = min(rows // 2, store.capacity - len(block.rows))
    helped = sum(map(len, segments))
    for segment in segments:
        if segment.start >= store.tail_after(block):
            return
        if helped > room:
            helped -= len(segment)
        else:
            yield segment


def _is_threatened(store: Store, person: Pool, block: Block) -> bool:
    """Whether writing the block would evict a row of a helped segment."""
    last = min(store.tail_after(block), store.head) - 1
    if last < store.tail:
        return False
    stop = last + int(store.words[last % len(store.words), AHEAD]) + 1
    return any(part.any() for part in store.spans(person.drawable, store.tail, stop))


def _helped_segments(store: Store, person: Pool) -> list[range]:
    """Return the positions of each helped segment that is held whole, oldest first."""
    slots = np.flatnonzero(person.drawable)
    positions = store.tail + (slots - store.tail) % len(store.words)
    starts, first = np.unique(positions - store.words[slots, BEHIND], return_index=True)
    stops = positions[first] + store.words[slots[first], AHEAD] + 1
    return [
        range(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True) if start >= store.tail
    ]
