"""From slots to the columns of a batch: n-step transitions, windows, and sequences with their burn-in."""

from collections.abc import Sequence

import numpy as np

from distreplay.replay.options import Hindsight
from distreplay.replay.storage import kernels
from distreplay.replay.storage.layout import AHEAD, CONTINUES, FLAGS, REWARD, Field, Layout
from distreplay.replay.storage.relabel import Relabelled
from distreplay.replay.storage.rows import IDENTITY, Columns, ReadAll, observe, observed_slots, read
from distreplay.replay.storage.store import UNLIMITED

_RETURNS = tuple(map(np.dtype, ("i4", "i8", "f4", "f4", "?", "?")))  # of the columns that `kernels.returns` fills


class Reader:
    """Gathers columns from a store's rows, or from those of a few episodes. Values keep their stored dtype.

    For the observation fields that are `mirrored`, it gives the slots to gather in place of their values.
    """

    def __init__(self, layout: Layout, hindsight: Hindsight | None, mirrored: Sequence[Field] = ()) -> None:
        self._layout = layout
        self._spec = layout.spec
        visible = [layout.fields[f"obs/{path}"] for path in self._spec.visible(hindsight).leaves]
        self._mirrored = mirrored
        self._obs = [field for field in visible if field.name not in [other.name for other in mirrored]]
        self._per_step = [field for group in ("action", "extra", "info") for field in layout.group(group)]
        state = self._spec.sequences and self._spec.sequences.state
        self._state = None if state is None else layout.fields[f"extra/{state}"]
        flat = [field for field in self._obs if not field.stack]
        self._read_all = ReadAll([*IDENTITY, *flat, *self._per_step], flat)
        self._has_more_obs = len(flat) < len(visible)  # than it reads
        clip = self._spec.reward_clip
        self._bounds = (float(clip.low), float(clip.high)) if clip else (-np.inf, np.inf)
        self._clips_sum = clip is not None and clip.on == "sum"
        self._step_bounds = self._spec.step_bounds

    def horizon(self, steps: int) -> int:
        """Return how many steps' rewards a draw of `steps` steps depends on."""
        return UNLIMITED if self._spec.derived.return_to_go else steps

    def steps(
        self,
        words: np.ndarray,
        slots: np.ndarray,
        new: Relabelled | None = None,
        max_reward: float = np.inf,
        to_go: np.ndarray | None = None,
    ) -> Columns:
        """Read a transition of up to n steps from each slot. `new` holds any relabelled goals and rewards.

        Each step's reward is clipped to ±`max_reward`, after any clipping of steps that the spec asks for.
        `to_go` is a store's return-to-go of each row. Without it, that is computed from `words`.
        """
        derived = self._spec.derived
        n = self._spec.n_step
        bounds = self._step_bounds
        if max_reward < np.inf:
            bounds = tuple(np.clip(bounds, -max_reward, max_reward).tolist())
        taken, following, reward, discount, terminated, truncated = self._returns(words, slots, n, bounds, new)
        if self._clips_sum:
            reward = reward.clip(*self._bounds)
        changed, goals = (new.changed, new.goals) if new else (None, {})
        columns = self._read_all(words, slots, following, changed, goals)
        columns.update(reward=reward, discount=discount, terminated=terminated, truncated=truncated)
        if self._has_more_obs:
            self._add_obs(columns, "", words, slots, new)
            self._add_obs(columns, "next_", words, following, new)
        self._add_derived(columns, words, slots, new)
        if derived.steps:
            columns["extra/steps"] = taken
        if derived.return_to_go:
            if max_reward < np.inf:  # the stored sums are of rewards that were not clipped to it
                to_go = None
            elif to_go is None:
                to_go = np.zeros(len(words), np.float32)
                kernels.fill_to_go(words, to_go, 0, 0, len(words), float(self._spec.gamma), *self._step_bounds)
            _, last, columns["extra/return_to_go"], columns["extra/final_discount"], _, _ = self._returns(
                words, slots, UNLIMITED, bounds, new, to_go
            )
            self._add_obs(columns, "final_", words, last, new)
        return columns

    def sequences(
        self,
        words: np.ndarray,
        slots: np.ndarray,
        length: int,
        ends_only: bool,
        new: Relabelled | None,
        to_go: np.ndarray | None,
        stops: np.ndarray | None = None,
    ) -> Columns:
        """Read `length` single steps from each slot, with zeros after the episode ends or its new goal is reached.

        A sequence's rows also end at their `stops`, and leave out the stored states.
        """
        reward, terminated, unpadded, to_go = self._grid(words, slots, length, new, to_go)
        fields = self._per_step
        if stops is not None:
            unpadded &= np.arange(length) < stops[:, None]
            terminated &= unpadded
            to_go = None if to_go is None else to_go * unpadded
            fields = [field for field in fields if field is not self._state]
        columns: Columns = {} if to_go is None else {"extra/return_to_go": to_go}
        taken = unpadded.sum(1)
        offsets = np.arange(length + 1)
        last = (offsets[1:] == words[slots, AHEAD, None]) & (words[slots, FLAGS, None] & CONTINUES == 0)
        columns.update(
            reward=np.where(unpadded, reward.clip(*self._bounds), 0).astype(np.float32),
            discount=(self._spec.gamma * (unpadded & ~terminated)).astype(np.float32),
            terminated=terminated,
            truncated=last & unpadded & ~terminated,
            unpadded=unpadded,
        )
        grid = np.where(offsets <= taken[:, None], (slots[:, None] + offsets) % len(words), -1)
        if ends_only:
            ends = np.stack([slots, (slots + taken - 1) % len(words)], 1)
            self._add_obs(columns, "", words, ends, new)
            self._add_obs(columns, "next_", words, (ends + 1) % len(words), new)
        else:
            self._add_obs(columns, "", words, grid, new)
        grid = np.where(unpadded, grid[:, :-1], -1)
        columns.update({field.name: read(words, field, grid) for field in fields})
        columns.update({field.name: read(words, field, slots) for field in IDENTITY})
        self._add_derived(columns, words, grid, new)
        if self._spec.derived.steps:
            columns["extra/steps"] = taken.astype(np.int32)
        return columns

    def with_burn_in(
        self,
        words: np.ndarray,
        slots: np.ndarray,
        burn_in: np.ndarray,
        new: Relabelled | None,
        to_go: np.ndarray | None,
    ) -> Columns:
        """Read the spec's sequence from each slot, of which the first `burn_in` steps are not trained on."""
        spec = self._spec
        steps = self._spec.sequence_steps
        assert spec.sequences
        columns = self.sequences(words, slots, steps, False, new, to_go, steps - spec.sequences.burn_in + burn_in)
        since = np.arange(steps) - burn_in[:, None]
        columns["trained"] = columns["unpadded"] & (since >= 0) & (since < spec.sequences.length)
        columns["burn_in"] = burn_in
        columns["step"] = columns["step"] + burn_in
        if self._state:  # a stored state knew the old goal
            columns["state"] = read(words, self._state, np.where(columns["relabelled"], -1, slots))
        return columns

    def _returns(
        self,
        words: np.ndarray,
        slots: np.ndarray,
        n: int,
        bounds: tuple[float, float],
        new: Relabelled | None,
        to_go: np.ndarray | None = None,
    ) -> tuple:
        count = len(slots)
        out = tuple([np.empty(count, kind) for kind in _RETURNS])
        args = (words, slots, int(n), float(self._spec.gamma), *bounds, out)
        relabelled = None if new is None else (new.which, new.counts, new.rewards, new.ends)
        if to_go is not None:
            kernels.returns_to_go(words, slots, to_go, float(self._spec.gamma), out)
            if relabelled:
                kernels.relabelled_returns(*args, relabelled)
        elif relabelled:
            kernels.mixed_returns(*args, relabelled)
        else:
            kernels.returns(*args)
        return out

    def _grid(
        self, words: np.ndarray, slots: np.ndarray, length: int, new: Relabelled | None, stored_to_go: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
        """Return each step's reward, whether it terminates and is reached, and any return-to-go: (N, length)."""
        counts, _, at, _, ends = kernels.unroll(words, slots, length)
        offsets = np.arange(length)
        valid = offsets < counts[:, None]
        reward = np.zeros(valid.shape)
        terminated = np.zeros(valid.shape, bool)
        to_go = None
        reward[valid] = words.view(np.float32)[at, REWARD]
        terminated[valid] = ends
        if stored_to_go is not None:
            to_go = np.zeros(valid.shape, np.float32)
            to_go[valid] = stored_to_go[at]
        if new is not None:
            row, column = np.nonzero(offsets < new.counts[:, None])
            cells = (new.which[row], column)
            steps = (new.counts.cumsum() - new.counts)[row] + column
            reward[cells] = new.rewards[steps]
            terminated[cells] = new.ends[steps]
            valid &= terminated.cumsum(1) - terminated == 0
            if to_go is not None:
                gamma = float(self._spec.gamma)
                bounds = self._step_bounds
                to_go[cells] = kernels.relabelled_to_go(new.counts, new.rewards, new.ends, gamma, *bounds)[steps]
                to_go[~valid] = 0
        return reward, terminated & valid, valid, to_go

    def _add_obs(
        self, columns: Columns, prefix: str, words: np.ndarray, slots: np.ndarray, new: Relabelled | None
    ) -> None:
        for field in self._mirrored:
            columns[prefix + field.name] = observed_slots(words, field, slots)
        for field in self._obs:
            if (name := prefix + field.name) in columns:
                continue
            columns[name] = observe(words, field, slots)
            if new is not None and field.name in new.goals:
                values = columns[name]
                between = values.ndim - 1 - len(field.shape)  # the axes of time and of a stack
                goals = new.goals[field.name]
                if values.ndim == goals.ndim == 2:
                    kernels.put_rows(values.view(np.uint8), new.changed, goals.view(np.uint8))
                else:
                    values[new.changed] = goals[(slice(None),) + (None,) * between]
                if slots.ndim > 1:
                    values[slots < 0] = 0

    def _add_derived(self, columns: Columns, words: np.ndarray, slots: np.ndarray, new: Relabelled | None) -> None:
        derived = self._spec.derived
        columns["relabelled"] = np.zeros(len(slots), bool)
        if new is not None:
            columns["relabelled"][new.changed] = True
        if derived.past_actions:
            past = kernels.history_slots(words, slots.ravel(), derived.past_actions, False)
            past = past.reshape(*slots.shape, derived.past_actions)
            columns["extra/past_actions"] = read(words, self._layout.fields["action/action"], past)
        if derived.one_hot:
            leaf = self._spec.action.leaves["action"]
            hot = columns["action/action"][..., None] == np.arange(int(leaf.low), int(leaf.high) + 1)
            columns["extra/one_hot"] = (hot & (slots >= 0)[..., None]).astype(np.float32)
