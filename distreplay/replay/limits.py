"""Finding the absurd readings among all that a buffer stores of an episode. `distreplay.core.readings` has the rule."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from distreplay.core.readings import LIMIT, AbsurdReading, ReadingLimits, find_absurd_rewards
from distreplay.core.spaces import Space
from distreplay.core.values import as_shape
from distreplay.replay.episode import Episode
from distreplay.replay.spec import Spec

INFO_LIMIT = 1e30  # an info may hold a time in nanoseconds, and no built-in network reads it
CHUNK_VALUES = 2**16  # that are looked at together, as a faulty sensor may give an error for each


class Absurd(NamedTuple):
    error: AbsurdReading
    steps: range  # those that it is part of, counted from the first that the episode or piece has


class StepLimits:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._obs = ReadingLimits(spec.stored)
        self._action = ReadingLimits(spec.action)

    def check(self, episode: Episode) -> None:
        """Raise `AbsurdReading` if there is one."""
        for absurd in self.find(episode):
            raise absurd.error

    def find(self, episode: Episode) -> Iterator[Absurd]:
        """Yield the absurd readings of an episode whose shapes fit the buffer."""
        spec = self._spec
        steps = len(episode)
        for first, obs in _chunks(_leaves(spec.stored, episode.obs, steps + 1)):
            for error in self._obs.find(obs, episode.start + first):
                row = first + (error.row or 0)
                yield Absurd(error, range(max(row - 1, 0), min(row + 1, steps)))
        for first, action in _chunks(_leaves(spec.action, episode.action, steps)):
            yield from _of_steps(self._action.find(action, episode.start + first), first)
        for first, chunk in _chunks({"reward": as_shape("reward", episode.reward, (), (steps,))}):
            yield from _of_steps(find_absurd_rewards(chunk["reward"], episode.start + first), first)
        for name in spec.extra:
            yield from _of_field(name, episode.extra[name], LIMIT, episode.start)
        for name in spec.info:
            yield from _of_field(f"info[{name!r}]", episode.info[name], INFO_LIMIT, episode.start)


def _leaves(space: Space, value: Any, rows: int) -> dict[str, np.ndarray]:
    flat = space.flatten(value)
    return {path: as_shape(space.label(path), flat[path], leaf.shape, (rows,)) for path, leaf in space.leaves.items()}


def _chunks(arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Yield the same few rows of each array, after the index of the first of them."""
    rows = max(map(len, arrays.values()))
    values = sum(array.size for array in arrays.values())
    step = max(CHUNK_VALUES * rows // max(values, 1), 1)
    for first in range(0, rows, step):
        yield first, {name: array[first : first + step] for name, array in arrays.items()}


def _of_steps(errors: list[AbsurdReading], first: int) -> Iterator[Absurd]:
    for error in errors:
        row = first + (error.row or 0)
        yield Absurd(error, range(row, row + 1))


def _of_field(label: str, values: Any, limit: float, start: int) -> Iterator[Absurd]:
    """For a stored field, which has no bounds of its own."""
    for first, chunk in _chunks({label: np.asarray(values)}):
        rows = chunk[label].reshape(len(chunk[label]), -1).astype(float)
        for row in np.flatnonzero((np.abs(rows) >= limit).any(1)).tolist():
            value = rows[row, np.abs(rows[row]).argmax()]
            step = first + row
            text = (
                f"{label} is {value:.3g} at step {start + step}, which is absurd: its size must be under {limit:.3g}."
            )
            yield Absurd(AbsurdReading(text), range(step, step + 1))
