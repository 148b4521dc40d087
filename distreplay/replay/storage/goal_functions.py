"""Calling a user's reward and termination functions on stored steps, whether or not they take batches."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from itertools import repeat
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.validation import suggestion
from distreplay.replay.frames.store import FrameStore
from distreplay.replay.options import Hindsight
from distreplay.replay.storage.goal_kernels import all_finite, pair_goals
from distreplay.replay.storage.layout import REWARD, Field, Layout
from distreplay.replay.storage.rows import Columns, as_bytes, observe, read

FIRST_COMPARED = 32  # rows of a function's first batch that are also computed alone; of its nth, 1/n as many
_NUMBER = np.generic | float | int
_MAPPING = dict | Mapping  # the first test is much the quicker


class RowFunction:
    """Wraps a user's function so that it returns one float a row. Arguments are nested arrays, rows first.

    A function written for one row may return the right shape for a batch, with wrong values. So some rows of every
    batch are also computed alone, and after the first difference the function is called row by row.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self.name = name
        self.calls = 0
        self._takes_batches = True
        self._needs_batch_axis: bool | None = None

    def __call__(self, count: int, make_args: Callable[[], tuple], at_goal: int | None = None) -> np.ndarray:
        """Return `count` values. `make_args` must return new arrays each time, as the function may write to them.

        `at_goal` is a row that has reached its goal, where a function that mixes rows is most likely to be wrong.
        """
        self.calls += 1
        if self._takes_batches:
            stride = -(-count // max(FIRST_COMPARED // self.calls, 1))
            compared = [*range(self.calls % stride, count, stride), *([] if at_goal is None else [at_goal])]
            if (values := self._batched(count, make_args(), compared)) is not None:
                return values
            self._takes_batches = False
        return np.array([self.single(args) for args in _rows(make_args(), count)])

    def single(self, args: tuple) -> float:
        """Return the value of one row. A function that takes only batches gets it as a batch of one."""
        if self._needs_batch_axis is None:
            try:
                value = self._number(deepcopy(args))
                self._needs_batch_axis = False
            except Exception as error:
                try:
                    value = self._number(_batch_of_one(args))
                except Exception:
                    raise error from None
                self._needs_batch_axis = True
            return value
        return self._number(_batch_of_one(args) if self._needs_batch_axis else args)

    def _batched(self, count: int, args: tuple, compared: list[int]) -> np.ndarray | None:
        """Return the values from one call, or None unless the rows `compared` get the same when computed alone."""
        copies = [_copy_of_row(args, row) for row in compared]
        try:
            values = np.array(self._function(*args), np.float64)
        except Exception:  # written for one row; a real fault shows again when it is called that way
            return None
        if values.shape not in ((count,), (count, 1)):
            return None
        for row, copy in zip(compared, copies, strict=True):
            if not math.isclose(values.item(row), self.single(copy), rel_tol=1e-4, abs_tol=1e-6):
                return None
        return values.reshape(count)

    def _number(self, args: tuple) -> float:
        answer = self._function(*args)
        if isinstance(answer, _NUMBER):
            return float(answer)
        if answer is None or np.size(answer) != 1:
            raise InputError(f"{self.name} must return one number for one row, not {answer!r}.")
        return float(np.asarray(answer).item())


def row_functions(options: Hindsight) -> tuple[RowFunction, RowFunction | None]:
    """Return the reward function, and the termination function if there is one."""
    name = "compute_reward" if options.compute_reward else "compute_rewards"
    ends = options.compute_terminated
    return RowFunction(getattr(options, name), name), RowFunction(ends, "compute_terminated") if ends else None


class GoalFunctions:
    """Computes the rewards and terminations of steps in packed rows, under their own goals or under others.

    Where the rows refer to their images, those are in `frames`, and goals that are images are references too.
    """

    def __init__(self, layout: Layout, options: Hindsight, frames: FrameStore | None = None) -> None:
        self._layout = layout
        self._frames = frames
        self._takes_goals = options.compute_reward is not None
        self.reward, self.terminated = row_functions(options)
        self.pairs = _goal_fields(layout, options)
        self._info = {field.name.removeprefix("info/"): field for field in layout.group("info")}
        self.inputs = (  # the fields that the functions are given
            [*self.pairs[0], *self._info.values()]
            if self._takes_goals
            else layout.group("obs") + layout.group("action")
        )
        self._forms = [(desired, achieved, _form(desired) == _form(achieved)) for desired, achieved in self.pairs]
        desired, achieved = self.pairs[0]
        is_converted = any(field.stack or field.frame or field.scaled for field in self.pairs[0])
        self._takes_stored_goals = self._takes_goals and not is_converted and desired.dtype == achieved.dtype

    def __call__(
        self,
        function: RowFunction,
        words: np.ndarray,
        at: np.ndarray,
        goals: Columns | None = None,
        owner: np.ndarray | None = None,
        at_goal: int | None = None,
    ) -> np.ndarray:
        """Call a function on the steps in the slots `at`. Step i has the goal `owner[i]` of `goals`, or else goal i.

        Without `goals`, a step has the goal in its next observation.
        """
        if not len(at):
            return np.empty(0)
        if not function.calls:
            self._probe(function, words, at)
        values = function(len(at), lambda: self._arguments(words, at, goals, owner), at_goal)
        if not all_finite(values):
            raise InputError(f"{function.name} returned {values[~np.isfinite(values)][0]}; it must be finite.")
        return values

    def under_own_goal(self, function: RowFunction, words: np.ndarray, at: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Call a function on steps under the goal that the env judged them by, given the `real` values that it gave.

        Where a step changes the goal, some envs judge it by the goal before and others by the goal after. The value
        that is nearer to the real one is returned.
        """
        values = self(function, words, at)
        desired = self.pairs[0][0]
        changes = read(words, desired, at) != read(words, desired, _following(words, at))
        if changes.any():
            moved = np.flatnonzero(changes.reshape(len(at), -1).any(1))
            earlier = self(function, words, at[moved], {d.name: read(words, d, at[moved]) for d, _ in self.pairs})
            nearer = abs(earlier - real[moved]) < abs(values[moved] - real[moved])
            values[moved[nearer]] = earlier[nearer]
        return values

    def own_rewards(self, words: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Return what the reward function gives for steps under the goals that they were stored with."""
        return self.under_own_goal(self.reward, words, at, stored_rewards(words, at))

    def achieved(self, words: np.ndarray, slots: np.ndarray) -> Columns:
        """Return the achieved goals in `slots`, in the form in which desired goals are stored."""
        goals = {}
        for desired, achieved, same in self._forms:
            values = read(words, achieved, slots)
            goals[desired.name] = values if same else self.as_stored(desired, self._decode(achieved, values))
        return goals

    def values(self, words: np.ndarray, field: Field, slots: np.ndarray) -> np.ndarray:
        """Return a field's decoded values in `slots`. Of a stack, that is the newest frame."""
        return self._decode(field, read(words, field, slots))

    def as_stored(self, field: Field, values: np.ndarray) -> np.ndarray:
        """Convert goals to the form that a row holds."""
        inline = field.inline
        values = (np.rint(np.clip(values, 0, 1) * 255) if inline.scaled else values).astype(inline.dtype, "C")
        if field.frame and self._frames:
            return self._frames.lend(values.reshape(-1).view(np.uint8).reshape(-1, inline.size))
        return values

    def _decode(self, field: Field, stored: np.ndarray) -> np.ndarray:
        if (frame := field.frame) and self._frames:
            pixels = self._frames.pixels(stored.ravel(), frame.size)
            return frame.decode(pixels.view(frame.dtype).reshape(*stored.shape, *frame.shape))
        return field.decode(stored)

    def _probe(self, function: RowFunction, words: np.ndarray, at: np.ndarray) -> None:
        """Give a function a first batch in which every other row is at its goal, whatever the real steps are like."""
        at = np.resize(at, FIRST_COMPARED)
        following = _following(words, at)
        goals = self.achieved(words, following)
        for desired, _ in self.pairs:
            goals[desired.name][::2] = read(words, desired, following[::2])
        function(len(at), lambda: self._arguments(words, at, goals, None))

    def _arguments(self, words: np.ndarray, at: np.ndarray, goals: Columns | None, owner: np.ndarray | None) -> tuple:
        if self._takes_stored_goals and goals and owner is not None:
            return self._stored_arguments(words, at, goals, owner)
        following = _following(words, at)

        def next_obs(field: Field) -> np.ndarray:
            if not goals or field.name not in goals:
                return self._decode(field, observe(words, field, following))
            new = goals[field.name].copy() if owner is None else goals[field.name].take(owner, 0)
            return self._decode(field, new[:, None].repeat(field.stack, 1) if field.stack else new)

        if self._takes_goals:
            desired, achieved = self.pairs[0]
            goal_pair = [next_obs(field)[:, -1] if field.stack else next_obs(field) for field in (achieved, desired)]
            return *goal_pair, {name: read(words, field, at) for name, field in self._info.items()}
        layout = self._layout
        flat = {field.name: read(words, field, at) for field in layout.group("action")}
        flat.update({field.name: next_obs(field) for field in layout.group("obs")})
        return layout.spec.action.nest(flat, "action/"), layout.spec.stored.nest(flat, "obs/")

    def _stored_arguments(self, words: np.ndarray, at: np.ndarray, goals: Columns, owner: np.ndarray) -> tuple:
        """Make the arguments in one pass, where goals are given to the function as they are stored."""
        desired, achieved = self.pairs[0]
        out = np.empty((2, len(at), achieved.size), np.uint8)
        pair_goals(words, at, achieved.offset, as_bytes(goals[desired.name]), owner, out)
        pair = np.ndarray((2, len(at), *achieved.shape), achieved.dtype, out)
        info = {name: read(words, field, at) for name, field in self._info.items()} if self._info else {}
        return pair[0], pair[1], info


def stored_rewards(words: np.ndarray, at: np.ndarray) -> np.ndarray:
    return words.view(np.float32)[at, REWARD]


def take(value: Any, rows: int | slice | np.ndarray) -> Any:
    """Index the first axis of every array in a nested value."""
    if isinstance(value, tuple):
        return tuple([take(item, rows) for item in value])
    if not isinstance(value, np.ndarray) and isinstance(value, Mapping):  # the first test is much the quicker
        return {key: take(item, rows) for key, item in value.items()}
    return None if value is None else value[rows]  # None stands for a dropped part of a Tuple


def _copy_of_row(value: Any, row: int) -> Any:
    """Like `take` of one row, but what a function writes to `value` does not show in it."""
    if isinstance(value, tuple):  # most items are arrays, for which this saves a call
        return tuple([item[row].copy() if type(item) is np.ndarray else _copy_of_row(item, row) for item in value])
    if isinstance(value, _MAPPING):
        return {key: _copy_of_row(item, row) for key, item in value.items()} if value else {}
    return None if value is None else value[row].copy()


def _rows(value: Any, count: int) -> Iterable[Any]:
    """Each row of a nested value. Its nesting is walked once, which is far quicker than a `take` for each row."""
    if isinstance(value, tuple):
        return zip(*(_rows(item, count) for item in value), strict=True) if value else repeat((), count)
    if isinstance(value, Mapping):
        return (dict(zip(value, row, strict=True)) for row in _rows(tuple(value.values()), count))
    return repeat(None, count) if value is None else value


def _batch_of_one(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_batch_of_one, value))
    if isinstance(value, Mapping):
        return {key: _batch_of_one(item) for key, item in value.items()}
    return None if value is None else np.array([value])


def _form(field: Field) -> tuple[np.dtype, bool]:
    return field.inline.dtype, field.inline.scaled


def _following(words: np.ndarray, at: np.ndarray) -> np.ndarray:
    following = at + 1
    following[following == len(words)] = 0  # quicker than a modulo
    return following


def _goal_fields(layout: Layout, options: Hindsight) -> list[tuple[Field, Field]]:
    """Return the (desired, achieved) fields of each goal key, the main pair first."""
    space = layout.spec.stored
    for key in (*options.goal_keys, *options.goal_keys.values(), *options.internal_keys):
        if key not in space.leaves or "items" not in space.tree:
            raise InputError(
                f"Hindsight needs the observation key {key!r}, but the stored observation is {space}."
                + (suggestion(key, space.leaves) or " Use an env with goals, or name its goal keys.")
            )
    if not layout.spec.visible(options).leaves:
        raise InputError("internal_keys hides the whole observation. Leave the agent at least one key.")
    pairs = [(layout.fields[f"obs/{d}"], layout.fields[f"obs/{a}"]) for d, a in options.goal_keys.items()]
    for desired, achieved in ((desired.inline, achieved.inline) for desired, achieved in pairs):
        if desired.shape != achieved.shape:
            raise InputError(
                f"{desired.name} has shape {desired.shape}, so it cannot be relabelled from {achieved.name}, "
                f"which has shape {achieved.shape}."
            )
    return pairs
