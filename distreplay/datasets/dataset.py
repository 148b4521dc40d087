"""What the reader of each format returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from distreplay.core.spaces import Space
from distreplay.datasets.recording import NamedWrapper, Recording
from distreplay.replay.episode import Episode
from distreplay.replay.storage.goal_functions import take


@dataclass(frozen=True)
class Dataset:
    """Episodes on disk, with their spaces. It can be iterated over any number of times."""

    obs: Space
    action: Space
    numbered: Callable[[], Iterator[tuple[int, Episode]]]  # yields each episode after its number in the file
    recording: Recording | None = None  # None: the file does not say how it was recorded
    wrappers: Sequence[NamedWrapper] = ()  # those in the env spec that Minari's own collector stores

    def __iter__(self) -> Iterator[Episode]:
        return (episode for _, episode in self.numbered())


def part_of(episode: Episode, first: int, stop: int) -> Episode:
    """Return the steps from `first` up to `stop` as an episode that is truncated."""
    steps = slice(first, stop)
    return replace(
        episode,
        obs=take(episode.obs, slice(first, stop + 1)),
        action=take(episode.action, steps),
        reward=episode.reward[steps],
        terminated=False,
        extra=take(episode.extra, steps),
        info=take(episode.info, steps),
        reset_info=take(episode.info, first - 1) if first else episode.reset_info,
        start=episode.start + first,
    )
