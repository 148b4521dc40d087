"""Reading a run of format 2, which stored a person's steps twice, as if it had stored them once.

It kept them unmarked in a shard, and gave a copy of each stretch to the demonstrations' store. A copy's id is that of
`~n`, where n is the actor's number of its first step. Here the shard's step gets the mark, and the copy is left out.
A copy whose step has been evicted is all that is left of it, so it stays and gets the mark.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distreplay.replay.journal.segment import Entry
from distreplay.replay.outside_ids import outside_id, outside_steps
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import INTERVENED, IS_STEP

Blocks = Callable[[Entry], Iterator[Block]]
ActorStep = tuple[str, int]  # an actor, and its number of a step


class Edit(NamedTuple):
    """What changes in one store's rows, by their positions."""

    marked: list[int]
    left_out: list[int]

    def to_entry(self, entry: Entry) -> Entry:
        fewer = {name: entry[name] - len(self.left_out) for name in ("size", "copies")}
        return {**entry, **fewer, "interventions": len(self.marked)}

    def to_blocks(self, blocks: Iterator[Block], tail: int) -> Iterator[Block]:
        marked = np.array(self.marked, np.int64)
        left_out = np.array(self.left_out, np.int64)
        start = tail
        for block in blocks:
            positions = np.arange(start, start + len(block.rows))
            block.rows["flags"][np.isin(positions, marked)] |= INTERVENED
            block.rows["flags"][np.isin(positions, left_out)] &= ~IS_STEP
            start += len(block.rows)
            yield block


def upgraded(entry: Entry) -> Entry:
    """Return a store's entry with all that format 3 added."""
    return {"aside": [], "set_aside": 0, "interventions": 0, **entry}


def has_copies(version: int, stores: Sequence[Entry]) -> bool:
    return version == 2 and bool(stores[-1]["copies"])


def without_copies(stores: Sequence[Entry], blocks: Blocks, history: int) -> list[Edit]:
    """Return the edit for each store. The last is the demonstrations'."""
    *shards, demos = stores
    copies = _copies(demos, blocks, history)
    stored = outside_steps(shards)
    edits = [Edit([], []) for _ in stores]
    for shard, edit in zip(shards, edits, strict=False):
        episodes = _outside_episodes(shard, blocks, history)
        for actor, first in _numbers(stored):
            for step, position in episodes.get(outside_id(actor, first), ()):
                if (copy := copies.pop((actor, first + step), None)) is not None:
                    edit.marked.append(position)
                    edits[-1].left_out.append(copy)
    for (actor, number), position in copies.items():
        if number < stored.get(actor, 0):
            edits[-1].marked.append(position)
        else:  # the run was killed between the copy and the step, which the actor will send again
            edits[-1].left_out.append(position)
    return edits


def _copies(demos: Entry, blocks: Blocks, history: int) -> dict[ActorStep, int]:
    """Return the position of each copy."""
    stretches = _outside_episodes(demos, blocks, history)
    copies = {}
    for actor, first in _numbers(demos["outside"]):
        for offset, (_, position) in enumerate(stretches.get(outside_id(actor, ~first), ())):
            copies[actor, first + offset] = position
    return copies


def _outside_episodes(entry: Entry, blocks: Blocks, history: int) -> dict[int, list[tuple[int, int]]]:
    """Return by id the index and the position of each step that can be drawn, of the episodes of outside actors."""
    episodes: dict[int, list[tuple[int, int]]] = {}
    start = entry["tail"]
    for rows, _, _ in blocks(entry):
        positions = np.arange(start, start + len(rows))
        has_history = np.minimum(rows["step"], history) <= positions - entry["tail"]
        wanted = (rows["flags"] & IS_STEP != 0) & has_history & (rows["episode"] < 0)
        columns = (column[wanted].tolist() for column in (rows["episode"], rows["step"], positions))
        for episode, step, position in zip(*columns, strict=True):
            episodes.setdefault(episode, []).append((step, position))
        start += len(rows)
    return episodes


def _numbers(ends: dict[str, int]) -> Iterator[ActorStep]:
    return ((actor, number) for actor, end in ends.items() for number in range(end))
