"""Hindsight: pick new goals for drawn rows, and compute the rewards and ends that follow from them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from distreplay.core.errors import InputError
from distreplay.replay.frames.store import FrameStore
from distreplay.replay.options import STRATEGIES, Hindsight
from distreplay.replay.storage import goal_kernels, kernels
from distreplay.replay.storage.goal_functions import GoalFunctions, stored_rewards
from distreplay.replay.storage.layout import Field, Layout
from distreplay.replay.storage.rows import Columns
from distreplay.replay.storage.store import Store


class Relabelled(NamedTuple):
    changed: np.ndarray  # the drawn rows that have a new goal
    goals: Columns  # for each of those, by desired field, as stored
    which: np.ndarray  # the drawn rows whose rewards were computed
    counts: np.ndarray  # for each of those, how many steps
    rewards: np.ndarray  # of those steps, end to end
    ends: np.ndarray  # whether each is a termination


class Relabeller:
    def __init__(self, layout: Layout, options: Hindsight, frames: FrameStore | None = None) -> None:
        self._options = options
        self._shares = options.shares
        self._functions = GoalFunctions(layout, options, frames)
        self._masks = mask_fields(layout, options)

    def __call__(
        self, store: Store, slots: np.ndarray, limit: int, rng: np.random.Generator, trained: np.ndarray | None = None
    ) -> Relabelled:
        """Relabel a share of `slots`, for up to `limit` steps from each. Goals are picked for any `trained` slots."""
        words = store.words
        shares = self._shares
        functions = self._functions
        if store.frames:
            store.frames.end_loans()  # of the last draw's goals
        source = rng.random(len(slots))
        (changed,) = (source < shares.achieved + shares.env).nonzero()
        chosen = slots.take(changed)
        goal_slots = self._goal_slots(store, chosen if trained is None else trained.take(changed), rng)
        goals = functions.achieved(words, goal_slots)
        if shares.env and len(from_env := np.flatnonzero(source[changed] >= shares.achieved)):
            for name, values in self.env_goals(len(from_env)).items():
                goals[name][from_env] = values
            goal_slots[from_env] = -1

        counts, owner, at, following, ends = kernels.unroll(words, chosen, limit)
        at_goal = goal_kernels.first_at_goal(following, owner, goal_slots)
        rewards = functions(functions.reward, words, at, goals, owner, at_goal)
        if self._options.residual:
            rewards += stored_rewards(words, at) - functions.own_rewards(words, at)
        if functions.terminated:
            # An end that the old goal caused is no end for another goal. One with another cause stays.
            stored = np.flatnonzero(ends)
            ends[stored] = functions(functions.terminated, words, at[stored]) == 0
            ends |= functions(functions.terminated, words, at, goals, owner, at_goal) != 0
            if self._masks and len(stuck := self._stuck(words, stored, following, owner, ends)):
                source[changed[stuck]] = np.inf  # they keep their goals
                is_changed = source[changed] < np.inf
                changed, counts = changed[is_changed], counts[is_changed]
                rewards, ends = rewards[is_changed[owner]], ends[is_changed[owner]]
                goals = {name: values[is_changed] for name, values in goals.items()}
        if not self._options.recompute:
            return Relabelled(changed, goals, changed, counts, rewards, ends)

        kept = np.flatnonzero(source >= shares.achieved + shares.env)
        kept_counts, _, at, _, kept_ends = kernels.unroll(words, slots[kept], limit)
        kept_rewards = functions(functions.reward, words, at)
        pairs = (changed, kept), (counts, kept_counts), (rewards, kept_rewards), (ends, kept_ends)
        return Relabelled(changed, goals, *(np.concatenate(pair) for pair in pairs))

    def own_rewards(self, words: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Return what the reward function gives for steps under the goals that they were stored with."""
        return self._functions.own_rewards(words, slots)

    def env_goals(self, count: int) -> Columns:
        """Draw `count` goals with `sample_goals`, check them, and return them as they would be stored."""
        assert self._options.sample_goals
        drawn = self._options.sample_goals(count)
        by_key = drawn if isinstance(drawn, Mapping) else {self._options.desired_key: drawn}
        goals = {}
        for desired, _ in self._functions.pairs:
            key = desired.name.removeprefix("obs/")
            if key not in by_key:
                raise InputError(f"sample_goals returned {list(by_key)}, but {key!r} is relabelled too.")
            values = np.asarray(by_key[key])
            shape = (count, *desired.inline.shape)
            if values.shape != shape or not np.isfinite(values).all():
                raise InputError(
                    f"sample_goals({count}) must return finite values of shape {shape} for "
                    f"{key!r}; it returned shape {values.shape}."
                )
            goals[desired.name] = self._functions.as_stored(desired, values)
        return goals

    def _stuck(
        self, words: np.ndarray, stored: np.ndarray, following: np.ndarray, owner: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        """Return the rows that now go on past one of the `stored` ends, though its mask names no legal action."""
        passed = stored[~np.isin(owner[stored], owner[ends])]
        has_action = np.zeros(len(passed), bool)
        for field in self._masks if len(passed) else ():
            has_action |= self._functions.values(words, field, following[passed]).reshape(len(passed), -1).any(1)
        return np.asarray(owner[passed[~has_action]])

    def _goal_slots(self, store: Store, slots: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Pick for each slot, by the strategy, the slot whose achieved goal it gets."""
        size = len(store.rows)
        if self._options.strategy == "random":
            return (store.draw_any(len(slots), rng) + 1) % size
        strategy = STRATEGIES.index(self._options.strategy)
        goal_slots = np.empty(len(slots), np.int64)
        goal_kernels.pick_goals(store.words, slots, rng.random(len(slots)), strategy, store.tail % size, goal_slots)
        return goal_slots


def mask_fields(layout: Layout, options: Hindsight) -> list[Field]:
    """The fields that hold the action mask, if there is one."""
    key = options.action_mask_key
    if key is None:
        return []
    fields = [field for field in layout.group("obs") if f"{field.name}/".startswith(f"obs/{key}/")]
    if not fields:
        raise InputError(f"action_mask_key is {key!r}, but the stored observation has no such key.")
    return fields
