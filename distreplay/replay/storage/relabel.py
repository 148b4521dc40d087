"""Hindsight: pick new goals for drawn rows, and compute the rewards and ends that follow from them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distreplay.checks import suggestion
from distreplay.errors import InputError
from distreplay.replay.options import STRATEGIES, Hindsight
from distreplay.replay.storage import kernels
from distreplay.replay.storage.goal_functions import RowFunction
from distreplay.replay.storage.layout import Field, Layout
from distreplay.replay.storage.rows import Columns, observe, read
from distreplay.replay.storage.store import Store


class Relabelled(NamedTuple):
    changed: np.ndarray  # the drawn rows that have a new goal
    goals: Columns  # for each of those, by desired field, as stored
    which: np.ndarray  # the drawn rows whose rewards were computed
    counts: np.ndarray  # for each of those, how many steps
    rewards: np.ndarray  # of those steps, end to end
    ends: np.ndarray  # whether each is a termination


class Relabeller:
    def __init__(self, layout: Layout, options: Hindsight) -> None:
        self._layout, self._options = layout, options
        self._shares = options.shares
        self._pairs = _goal_fields(layout, options)
        self._info = {field.name.removeprefix("info/"): field for field in layout.group("info")}
        name = "compute_reward" if options.compute_reward else "compute_rewards"
        self._reward = RowFunction(getattr(options, name), name)
        ends = options.compute_terminated
        self._terminated = ends and RowFunction(ends, "compute_terminated")

    def __call__(self, store: Store, slots: np.ndarray, limit: int, rng: np.random.Generator) -> Relabelled:
        """Relabel a share of `slots`, for up to `limit` steps from each."""
        words, shares = store.words, self._shares
        source = rng.random(len(slots))
        (changed,) = (source < shares.achieved + shares.env).nonzero()
        chosen = slots.take(changed)
        goals = self._achieved_goals(store, chosen, rng)
        if shares.env and len(from_env := np.flatnonzero(source[changed] >= shares.achieved)):
            for name, values in self._env_goals(len(from_env)).items():
                goals[name][from_env] = values

        counts, owner, at, following, ends = kernels.unroll(words, chosen, limit)
        rewards = self._call(self._reward, words, at, following, goals, owner)
        if self._terminated:
            # An end that the old goal caused is no end for another goal. One with another cause stays.
            stored = np.flatnonzero(ends)
            ends[stored] = self._call(self._terminated, words, at[stored], following[stored]) == 0
            ends |= self._call(self._terminated, words, at, following, goals, owner) != 0
        if not self._options.recompute:
            return Relabelled(changed, goals, changed, counts, rewards, ends)

        kept = np.flatnonzero(source >= shares.achieved + shares.env)
        kept_counts, _, at, following, kept_ends = kernels.unroll(words, slots[kept], limit)
        kept_rewards = self._call(self._reward, words, at, following)
        pairs = (changed, kept), (counts, kept_counts), (rewards, kept_rewards), (ends, kept_ends)
        return Relabelled(changed, goals, *(np.concatenate(pair) for pair in pairs))

    def own_rewards(self, words: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Return what the reward function gives for steps under the goals that they were stored with."""
        return self._call(self._reward, words, slots, (slots + 1) % len(words))

    def try_functions(self, words: np.ndarray, slots: np.ndarray) -> None:
        """Call the other functions once, so that a fault in them shows before it is needed."""
        if self._terminated:
            self._call(self._terminated, words, slots, (slots + 1) % len(words))
        if self._shares.env:
            self._env_goals(2)

    def _achieved_goals(self, store: Store, slots: np.ndarray, rng: np.random.Generator) -> Columns:
        size = len(store.rows)
        if self._options.strategy == "random":
            at = (store.draw_uniform(len(slots), rng) + 1) % size
        else:
            strategy = STRATEGIES.index(self._options.strategy)
            at = kernels.goal_slots(store.words, slots, rng.random(len(slots)), strategy, store.tail % size)
        goals = {}
        for desired, achieved in self._pairs:
            values = read(store.words, achieved, at)
            same = (desired.dtype, desired.scaled) == (achieved.dtype, achieved.scaled)
            goals[desired.name] = values if same else _as_stored(desired, achieved.decode(values))
        return goals

    def _env_goals(self, count: int) -> Columns:
        assert self._options.sample_goals
        drawn = self._options.sample_goals(count)
        by_key = drawn if isinstance(drawn, Mapping) else {self._options.desired_key: drawn}
        goals = {}
        for desired, _ in self._pairs:
            key = desired.name.removeprefix("obs/")
            if key not in by_key:
                raise InputError(f"sample_goals returned {list(by_key)}, but {key!r} is relabelled too.")
            values = np.asarray(by_key[key])
            if values.shape != (count, *desired.shape) or not np.isfinite(values).all():
                raise InputError(
                    f"sample_goals({count}) must return finite values of shape {(count, *desired.shape)} for "
                    f"{key!r}; it returned shape {values.shape}."
                )
            goals[desired.name] = _as_stored(desired, values)
        return goals

    def _call(
        self,
        function: RowFunction,
        words: np.ndarray,
        at: np.ndarray,
        following: np.ndarray,
        goals: Columns | None = None,
        owner: np.ndarray | None = None,
    ) -> np.ndarray:
        """Call a goal function on some steps. It gets arrays of its own, as it may write to its arguments."""
        if not len(at):
            return np.empty(0)
        args: tuple[Any, ...]
        if self._options.compute_reward:
            desired, achieved = self._pairs[0]
            goal = (
                goals[desired.name].take(owner, 0) if goals and owner is not None else read(words, desired, following)
            )
            info = {name: read(words, field, at) for name, field in self._info.items()}
            args = achieved.decode(read(words, achieved, following)), desired.decode(goal), info
        else:
            layout = self._layout
            flat = {field.name: read(words, field, at) for field in layout.group("action")}
            for field in layout.group("obs"):
                values = observe(words, field, following)
                if goals and field.name in goals:
                    values[:] = goals[field.name][owner][:, None] if field.stack else goals[field.name][owner]
                flat[field.name] = field.decode(values)
            args = layout.spec.action.nest(flat, "action/"), layout.spec.stored.nest(flat, "obs/")
        return function(len(at), *args)


def _as_stored(field: Field, values: np.ndarray) -> np.ndarray:
    return (np.rint(np.clip(values, 0, 1) * 255) if field.scaled else values).astype(field.dtype)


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
    for desired, achieved in pairs:
        if desired.shape != achieved.shape:
            raise InputError(
                f"{desired.name} has shape {desired.shape}, so it cannot be relabelled from {achieved.name}, "
                f"which has shape {achieved.shape}."
            )
    return pairs
