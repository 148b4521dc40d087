"""The episodes that a store holds, and does not draw from."""

from collections.abc import Iterable

import numpy as np


class SetAside:
    """`holds` marks the slots of their steps, of which there are `steps`.

    An episode's id is remembered for one turn of the ring after its last row, so that a late piece is set aside too.
    """

    def __init__(self, slots: int) -> None:
        self.holds = np.zeros(slots, bool)
        self.steps = 0
        self.episodes: dict[int, int] = {}  # by id: a position that none of its rows reaches

    def remember(self, episodes: Iterable[int], head: int) -> None:
        self.episodes.update(dict.fromkeys(episodes, head))

    def forget_before(self, tail: int) -> None:
        self.episodes = {episode: head for episode, head in self.episodes.items() if head >= tail}

    def add(self, slots: np.ndarray) -> None:
        self.holds[slots] = True
        self.steps += len(slots)

    def remove(self, slots: np.ndarray) -> np.ndarray:
        """Let go of some slots. Returns those of them that were held."""
        slots = slots[self.holds[slots]]
        self.holds[slots] = False
        self.steps -= len(slots)
        return slots
