"""Packing the steps of many envs into rows, with no Python work for each env or each episode."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.jit import kernel
from distreplay.core.steps import Steps
from distreplay.replay.encode import draw_masks, stored_values
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.layout import CONTINUES, IS_STEP, PIECE, TERMINATED, Field

FIRST_DEPTH = 16  # rows of each env's ring, which grows as it must
_NOTES = "notes"  # the name of their column


class Recorded(NamedTuple):
    """Whole episodes and pieces, one after another, as a shard takes them."""

    rows: np.ndarray
    notes: np.ndarray | None  # for each row, what was noted with its step


class _Segments(NamedTuple):
    """Episodes or pieces that are ready to be taken. Each array has one value for each."""

    env: np.ndarray
    first: np.ndarray  # the position of its first row in that env's ring
    last: np.ndarray
    episode: np.ndarray
    start: np.ndarray  # this and the next two are as in an `Episode`
    before: np.ndarray
    after: np.ndarray
    flags: np.ndarray


class VectorRecorder:
    """Writes steps into a (T, N) array for each field, kept flat, in which each env has a ring of T rows.

    An episode of T steps takes T+1 rows there, as in a shard. An env's *positions* count its rows from the start.
    Episodes get ids from `first_id` on, and are cut into the same pieces as a `Writer` cuts. `rng` draws the bootstrap
    masks. Extra fields that the steps lack are left at zero.
    """

    def __init__(
        self, plan: BufferPlan, count: int, piece_steps: int, rng: np.random.Generator, first_id: int = 0
    ) -> None:
        self._plan, self._spec, self._rng, self._next_id = plan, plan.spec, rng, first_id
        self._count, self._piece = count, plan.piece_steps(piece_steps)
        self._obs = {path: plan.layout.fields[f"obs/{path}"] for path in plan.spec.stored.leaves}
        self._actions = {path: plan.layout.fields[f"action/{path}"] for path in plan.spec.action.leaves}
        self._parts = ActionParts(plan.spec.action)
        self._size = FIRST_DEPTH * count  # of each column
        stored = [*self._obs.values(), *self._actions.values(), *plan.layout.group("info")]
        stored += [plan.layout.fields[f"extra/{name}"] for name in plan.spec.extra]
        self._columns = {field.name: np.zeros((self._size, *field.shape), field.dtype) for field in stored}
        self._columns["reward"] = np.zeros(self._size, np.float32)
        # Of each env: the positions of its newest row, of its open segment's first, and of the oldest not yet taken.
        self._head, self._first, self._tail = np.full(count, -1), np.zeros(count, int), np.zeros(count, int)
        self._episode, self._start, self._before = np.zeros(count, int), np.zeros(count, int), np.zeros(count, int)
        self._open = np.zeros(count, bool)
        self._ready: list[_Segments] = []
        self._room = self._until_long = 0  # calls that surely fit in the rings, and that leave no segment too long

    def begin(self, envs: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
        """Begin an episode in each of `envs`, whose last has ended. `obs` has a row for every env."""
        values = {field.name: as_stored(field, obs[path].take(envs, 0)) for path, field in self._obs.items()}
        self._make_room()
        slots = _advance(self._head, envs, self._size)[1]
        self._first[envs] = self._head[envs]
        for name, value in values.items():
            self._columns[name][slots] = value
        self._episode[envs] = np.arange(self._next_id, self._next_id + len(envs))
        self._next_id += len(envs)
        self._start[envs], self._before[envs], self._open[envs] = 0, 0, True

    def add(self, steps: Steps, notes: np.ndarray | None = None) -> None:
        """Record steps, each with a row of `notes` if any. If a value cannot be stored, it raises and records none."""
        envs = steps.envs
        obs = {field.name: as_stored(field, steps.next_obs[path]) for path, field in self._obs.items()}
        parts = self._parts.split(steps.action)
        action = {field.name: as_stored(field, parts[path]) for path, field in self._actions.items()}
        if self._piece is None and self._until_long <= 0:
            longest = int((self._head - self._first)[self._open].max(initial=0))
            self._plan.check_length(int((self._head - self._first)[envs].max(initial=0)) + 1, at_least=True)
            self._until_long = self._plan.shard_capacity - 1 - longest
        self._make_room()
        columns, (slots, following) = self._columns, _advance(self._head, envs, self._size)
        columns["reward"][slots] = steps.reward
        for name, value in action.items():
            columns[name][slots] = value
        for name, value in steps.extra.items():
            columns[f"extra/{name}"][slots] = value
        for name in self._spec.info:
            columns[f"info/{name}"][slots] = steps.info[name]
        if notes is not None:
            if _NOTES not in columns:
                columns[_NOTES] = np.zeros((self._size, *notes.shape[1:]), notes.dtype)
            columns[_NOTES][slots] = notes
        for name, value in obs.items():
            columns[name][following] = value
        if np.count_nonzero(steps.ended):
            self._end(envs[steps.ended], TERMINATED * steps.terminated[steps.ended])
        self._until_long -= 1
        if self._piece is not None and self._until_long <= 0:
            self._cut_pieces(self._piece)

    def end_all(self) -> None:
        """End the episodes that are under way, as truncated."""
        self.cut(np.arange(self._count))

    def cut(self, envs: np.ndarray) -> None:
        """End any episodes that are under way in `envs`, as truncated."""
        with_steps = envs[(self._open & (self._head - self._first > self._before))[envs]]
        self._end(with_steps, np.zeros(len(with_steps), int))
        self._open[envs] = False

    def take(self) -> Recorded | None:
        """Remove and return the episodes and pieces that are ready, in the order in which they became so."""
        if not self._ready:
            return None
        ready, self._ready = _Segments(*map(np.concatenate, zip(*self._ready, strict=True))), []
        sizes = ready.last - ready.first + 1
        if not len(sizes):
            return None
        ends = sizes.cumsum()
        behind = np.arange(ends[-1]) - (ends - sizes).repeat(sizes)
        ahead = (sizes - 1).repeat(sizes) - behind
        slots = ((ready.first.repeat(sizes) + behind) * self._count + ready.env.repeat(sizes)) % self._size
        values = {name: column.take(slots, 0) for name, column in self._columns.items()}
        if self._spec.masks:
            values["extra/mask"] = draw_masks(self._spec.masks, len(slots), self._rng)
        rows, notes = np.zeros(len(slots), self._plan.layout.dtype), values.pop(_NOTES, None)
        for name, value in values.items():
            if not name.startswith("obs/"):
                value[ends - 1] = 0  # a segment's last row has no step
            rows[name] = value

        pieces = (ready.start > 0) | (ready.before > 0) | (ready.flags & CONTINUES > 0)
        drawable = (behind >= ready.before.repeat(sizes)) & (ahead > ready.after.repeat(sizes))
        rows["episode"], rows["step"] = ready.episode.repeat(sizes), ready.start.repeat(sizes) + behind
        rows["ahead"], rows["behind"] = ahead, behind
        rows["flags"] = (ready.flags | PIECE * pieces).repeat(sizes) | IS_STEP * drawable
        self._tail = np.where(self._open, self._first, self._head + 1)
        return Recorded(rows, notes)

    def _end(self, envs: np.ndarray, flags: np.ndarray) -> None:
        self._close(envs, 0, flags)
        self._open[envs] = False

    def _close(self, envs: np.ndarray, after: int, flags: np.ndarray) -> None:
        about = self._first[envs], self._head[envs], self._episode[envs], self._start[envs], self._before[envs]
        self._ready.append(_Segments(envs, *about, np.full(len(envs), after), flags))

    def _cut_pieces(self, piece: int) -> None:
        """Close the segments that hold `piece` steps of their own. Each goes on in a new one, which overlaps it."""
        lookahead = self._spec.lookahead
        own = np.where(self._open, self._head - self._first - self._before, 0) - lookahead
        if len(envs := np.flatnonzero(own >= piece)):
            self._close(envs, lookahead, np.full(len(envs), CONTINUES))
            done = self._head[envs] - self._first[envs] - lookahead
            self._before[envs] = before = np.minimum(self._spec.history, done)
            self._first[envs] += done - before
            self._start[envs] += done - before
            own[envs] = 0
        self._until_long = piece - int(own.max())

    def _make_room(self) -> None:
        """See to it that each ring has room for one more row."""
        if self._room <= 0:
            depth, held = self._size // self._count, int((self._head - self._tail).max()) + 1
            if held >= depth:
                # Position p moves from row p % depth to row p % (2 * depth), which is one of the two copies of it.
                self._columns = {name: np.concatenate((column, column)) for name, column in self._columns.items()}
                self._size, depth = 2 * self._size, 2 * depth
            self._room = depth - held
        self._room -= 1


def split_rows(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut rows between segments, into parts of up to `size` rows. A longer segment is a part by itself."""
    ends, cuts = np.flatnonzero(rows["ahead"] == 0) + 1, [0]
    while cuts[-1] < len(rows):
        first, fitting = ends.searchsorted([cuts[-1], cuts[-1] + size], "right")
        cuts.append(int(ends[max(first, fitting - 1)]))
    return np.split(rows, cuts[1:-1])


@kernel()
def _advance(head: np.ndarray, envs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Move the heads of `envs` on by one. Returns their slots in a column of `size`, before and after."""
    before, after = np.empty(len(envs), np.int64), np.empty(len(envs), np.int64)
    for i, env in enumerate(envs):
        before[i] = (head[env] * len(head) + env) % size
        head[env] += 1
        after[i] = (head[env] * len(head) + env) % size
    return before, after


def as_stored(field: Field, values: np.ndarray) -> np.ndarray:
    """Convert checked values to their stored form. Of a frame stack, that is the newest frame."""
    values = values[:, -1] if field.stack else values
    return values if values.dtype == field.dtype else stored_values(field, values, len(values))
