"""Finding the episodes of a saved buffer that hold an absurd reading, and setting them aside."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distreplay.replay.io.loading import SavedReplay, segments
from distreplay.replay.io.unpack_episodes import with_context, without_aside
from distreplay.replay.journal.segment import Entry
from distreplay.replay.limits import StepLimits
from distreplay.replay.storage.block import Block
from distreplay.replay.storage.layout import INTERVENED, IS_STEP


class AbsurdEpisode(NamedTuple):
    id: int
    steps: int  # that were set aside
    cause: str  # names its first absurd reading


def set_aside_absurd(saved: SavedReplay) -> list[AbsurdEpisode]:
    """Set aside each episode that holds an absurd reading. Call it after the recovery, and before `restore`.

    It reads every row, and changes no file: the shards that are filled from `saved` keep the change.
    """
    limits = StepLimits(saved.spec)
    causes: dict[int, str] = {}
    for entry in saved.stores:
        for segment in _segments(saved, entry):
            episode = with_context(segment, saved.layout)
            if absurd := next(limits.find(episode), None):
                causes.setdefault(int(segment.rows["episode"][0]), str(absurd.error))
    steps: Counter[int] = Counter()
    for entry in saved.stores if causes else ():
        steps += _set_aside(saved, entry, set(causes))
    return [AbsurdEpisode(episode, steps[episode], cause) for episode, cause in causes.items()]


def _segments(saved: SavedReplay, entry: Entry) -> Iterator[Block]:
    return segments(without_aside(saved.blocks(entry), entry["aside"]), saved.spec.history)


def _set_aside(saved: SavedReplay, entry: Entry, episodes: set[int]) -> Counter[int]:
    """Change one store's entry. Returns how many steps it had of each episode."""
    steps: Counter[int] = Counter()
    for rows, _, _ in _segments(saved, entry):
        if (episode := int(rows["episode"][0])) in episodes:
            own = rows["flags"][rows["flags"] & IS_STEP != 0]
            steps[episode] += len(own)
            entry["interventions"] -= int(np.count_nonzero(own & INTERVENED))
    entry["size"] -= steps.total()
    entry["set_aside"] += steps.total()
    entry["aside"] = sorted({*entry["aside"], *episodes})
    return steps
