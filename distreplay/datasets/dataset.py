"""What the reader of each format returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from distreplay.core.spaces import Space
from distreplay.replay.episode import Episode


@dataclass(frozen=True)
class Dataset:
    """Episodes on disk, with their spaces. It can be iterated over any number of times."""

    obs: Space
    action: Space
    _episodes: Callable[[], Iterator[Episode]]

    def __iter__(self) -> Iterator[Episode]:
        return self._episodes()
