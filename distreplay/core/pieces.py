"""Where episodes are cut into pieces. It uses NumPy alone, so that an outside actor cuts as a worker does.

An episode of T steps is T+1 *rows*: row t has observation t and the step taken from it. An env's *positions* count
its rows from its very first. A *segment* is the rows of a whole episode, or of one piece.

A piece repeats the `history` steps before its own, which frame stacks reach back to, and the `lookahead` steps after
them, which n-step returns reach into. With 3 steps to a piece and one of each, an episode of 8 steps is:

    steps in the segment   0 1 2 3      2 3 4 5 6      5 6 7
    its own                0 1 2          3 4 5          6 7
"""

from typing import NamedTuple

import numpy as np


class Segments(NamedTuple):
    """Episodes or pieces that are complete. Each array has one value for each."""

    env: np.ndarray
    first: np.ndarray  # the position of its first row
    last: np.ndarray
    episode: np.ndarray  # the id
    start: np.ndarray  # the step in the episode of its first row
    before: np.ndarray  # steps that it repeats before its own
    after: np.ndarray
    terminated: np.ndarray
    continues: np.ndarray  # the episode goes on in another piece

    @property
    def sizes(self) -> np.ndarray:
        """The rows of each."""
        return self.last - self.first + 1

    def part(self, which: np.ndarray) -> "Segments":
        return Segments(*(column[which] for column in self))


class PieceCutter:
    """Follows the episodes of `count` envs, and says which rows make up each segment. It holds no values.

    With `piece_steps` of None, episodes stay whole.
    """

    def __init__(self, count: int, piece_steps: int | None, history: int = 0, lookahead: int = 0) -> None:
        self._piece_steps = piece_steps
        self._history = history
        self._lookahead = lookahead
        self.head = np.full(count, -1)  # the position of each env's newest row
        self.is_open = np.zeros(count, bool)  # whether an episode is under way
        # Of each env's open segment:
        self.first = np.zeros(count, int)
        self.start = np.zeros(count, int)
        self.before = np.zeros(count, int)
        self._episode = np.zeros(count, int)
        self.kept_back: np.ndarray | None = None  # whether `take` leaves the end of each env's newest episode
        self._complete: list[Segments] = []
        self._surely_short = 0  # calls of `step` after which no segment can be long enough to cut

    def begin(self, envs: np.ndarray, ids: np.ndarray) -> None:
        """Count the first row of an episode in each of `envs`, whose last has ended."""
        self.head[envs] += 1
        self.first[envs] = self.head[envs]
        self.start[envs] = 0
        self.before[envs] = 0
        self._episode[envs] = ids
        self.is_open[envs] = True

    def step(self, envs: np.ndarray, terminated: np.ndarray, ended: np.ndarray) -> None:
        """Count one step of each of `envs`."""
        if len(envs) == len(self.head):
            self.head = self.head + 1  # `+=` takes twice as long on an array of one
        else:
            self.head[envs] += 1
        if np.count_nonzero(ended):
            self._end(envs[ended], terminated[ended])
        self._surely_short -= 1
        if self._piece_steps is not None and self._surely_short <= 0:
            self._cut_long_segments(self._piece_steps)

    def cut(self, envs: np.ndarray) -> None:
        """End any episodes that are under way in `envs`, as truncated. A segment with no step of its own is dropped."""
        with_steps = envs[self.own_steps()[envs] > 0]
        if len(with_steps):
            self._end(with_steps, np.zeros(len(with_steps), bool))
        self.is_open[envs] = False
        if self.kept_back is not None:
            self.kept_back[envs] = False

    def own_steps(self) -> np.ndarray:
        """The steps of each env that no complete segment has as its own."""
        return np.where(self.is_open, self.head - self.first - self.before, 0)

    def take(self) -> Segments | None:
        """Remove and return the complete segments, in the order in which they became so."""
        complete = self._complete
        if not complete:
            return None
        self._complete = []
        segments = Segments(*map(np.concatenate, zip(*complete, strict=True)))
        if self.kept_back is None:
            return segments
        waits = self.kept_back[segments.env] & (segments.last == self.head[segments.env]) & ~segments.continues
        if waits.any():
            self._complete.append(segments.part(waits))
        return None if waits.all() else segments.part(~waits)

    def _end(self, envs: np.ndarray, terminated: np.ndarray) -> None:
        self._close(envs, terminated, np.zeros(len(envs), int), np.zeros(len(envs), bool))
        self.is_open[envs] = False

    def _close(self, envs: np.ndarray, terminated: np.ndarray, after: np.ndarray, continues: np.ndarray) -> None:
        segments = Segments(
            env=envs,
            first=self.first[envs],
            last=self.head[envs],
            episode=self._episode[envs],
            start=self.start[envs],
            before=self.before[envs],
            after=after,
            terminated=terminated,
            continues=continues,
        )
        self._complete.append(segments)

    def _cut_long_segments(self, piece_steps: int) -> None:
        """Close the segments that hold `piece_steps` steps and their lookahead. Each goes on in a new one."""
        own = self.own_steps() - self._lookahead
        envs = np.flatnonzero(own >= piece_steps)
        if len(envs):
            continues = np.ones(len(envs), bool)
            self._close(envs, ~continues, np.full(len(envs), self._lookahead), continues)
            done = self.head[envs] - self.first[envs] - self._lookahead
            self.before[envs] = np.minimum(self._history, done)
            left_behind = done - self.before[envs]
            self.first[envs] += left_behind
            self.start[envs] += left_behind
            own[envs] = 0
        self._surely_short = piece_steps - int(own.max())
