"""The one env loop. Workers, evaluators, `collect` and the start-up checks all step their envs through it.

Actor ── actions ─▶ envs ── Steps ─▶ Adder
                             └─────▶ Scorer
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distreplay.collecting.mask_rules import check_masks
from distreplay.collecting.reading_guard import ReadingGuard
from distreplay.core.action_masks import with_dead_ends
from distreplay.core.actions import ActionParts
from distreplay.core.actor import Actor, Override, blank_state
from distreplay.core.adder import Adder
from distreplay.core.errors import RunError
from distreplay.core.scorer import OUTCOME, SUCCESS_KEYS
from distreplay.core.spaces import Space
from distreplay.core.steps import IdleRewards, Leaves, Steps
from distreplay.core.tracked import Tracked
from distreplay.core.values import BadValue
from distreplay.envs.description import EnvDescription
from distreplay.envs.scoring import stored_entry, success_of
from distreplay.envs.stagger import first_lengths, shorten_episodes
from distreplay.envs.stepper import BeforeReset, Begun, Stepper
from distreplay.envs.vector.info import given_by, numbers
from distreplay.replay.spec import Column

Exploration = Callable[[Leaves, np.ndarray], Override | None]  # from some rows' observations, and those rows


class EnvLoop:
    """Call `reset`, and then `step`. An episode that has ended stays as it is until its env's next step.

    Each step must give the entries of `info`, with those shapes and dtypes. `tracked` sums the entries in `track`.

    An absurd reading in the leaves of `watched` never reaches the actor, which gets that env's last sound observation,
    and an absurd reward counts as 0. The adder's episode is cut before such a step, which counts in `set_aside`.

    If the envs lose their last observations, the step at a time-out counts in the score, and is not recorded.

    An actor on a torch `device` gets the tensors that the envs gave there, in the place of their copies on the host.

    With `stagger`, the games that a `reset` begins time out one after another. Those that it cuts off have no outcome.
    """

    def __init__(
        self,
        *,
        description: EnvDescription,
        envs: Stepper,
        actor: Actor,
        explore: bool,
        adder: Adder | None = None,
        watched: Space | None = None,
        info: Mapping[str, Column] | None = None,
        track: Sequence[str] = (),
        device: Any = None,
        stagger: bool = False,
    ) -> None:
        self.envs = envs
        self.scorer = description.scorer(envs)
        self.guard = ReadingGuard(
            watched or envs.env.space, len(envs.all), envs.name, description.factory.settings.frame_stack
        )
        self.tracked = Tracked()
        self.set_aside = 0
        self.outcome_counts = np.zeros(len(envs.games), np.int64)  # of each game, since the last `reset`
        self.obs: Leaves = {}  # each row's newest
        self._whole_games = description.factory.whole_games
        self._settings = description.factory.settings
        self._span = description.stagger_span if stagger else None
        self._cut_at: np.ndarray | None = None  # the length at which each game is cut off; inf for a whole one
        self._actor = actor
        self._device = device
        self._takes_tensors = False
        self._explore = explore
        self._adder = adder
        self._info = info or {}
        self._track = track
        self._read_keys = frozenset([*SUCCESS_KEYS, *track])  # of an info, beside those that are stored
        self._masks = ActionParts(description.action) if description.action.action_mask else None
        self._state = blank_state(actor, len(envs.all))
        self._surplus: Steps | None = None  # what the last step brought beyond the most that was asked for
        self._unrecorded = envs.all[:0]  # rows that go on after an absurd reading, as they cannot be reset alone
        self._finished: list[tuple[np.ndarray, np.ndarray]] = []  # games, and their outcomes

    def reset(self, seeds: Sequence[int], before: BeforeReset = lambda seed: None) -> None:
        """Begin games as `Stepper.reset` does. Episodes that are under way are cut off."""
        self.cut()
        self.scorer.forget()
        self._surplus = None
        self._unrecorded = self.envs.all[:0]
        self.outcome_counts[:] = 0
        self.envs.hand_to(self, self._whole_games)
        self._begin(self.envs.reset(seeds, before))
        if self._span:
            lengths = first_lengths(len(self.envs.games), self._span, np.random.default_rng(seeds[0]))
            shorten_episodes(self.envs, self._settings, lengths, self._span)
            self._cut_at = np.where(lengths < self._span, lengths, np.inf)
        self._takes_tensors = self._device is not None and self.envs.env.device is not None

    def step(
        self, rows: np.ndarray | None = None, *, most: int | None = None, exploration: Exploration | None = None
    ) -> Steps:
        """Step all envs, or only `rows` if they do not step together. Returns the steps, which the adder now has.

        Any beyond the `most` are held back, and the next call gives those in the place of a new step.
        """
        steps = self._surplus or self._play(self.envs.all if rows is None else rows, exploration)
        self._surplus = None
        if most is not None and len(steps.envs) > most:
            self._surplus = steps.part(slice(most, None))
            steps = steps.part(slice(most))
        if np.count_nonzero(steps.ended):
            games = self.scorer.finished(self.envs.finished(steps), steps)
            self._finish(games, self.scorer.outcomes(games))
            if self._adder and self.envs.env.loses_last_obs:
                steps = self._without_time_outs(steps)
        if self._adder and len(steps.envs):
            self._store(self._adder.add, steps)
        return steps

    @property
    def holds_steps(self) -> bool:
        """Whether the last `step` held some back."""
        return self._surplus is not None

    def cut(self) -> None:
        """Have the adder end the episodes that are under way, as truncated."""
        if self._adder:
            self._adder.cut(self.envs.all)

    def take_finished(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the games that have ended since the last call, and an `OUTCOME` for each."""
        finished, self._finished = self._finished, []
        if not finished:
            return self.envs.games[:0], np.empty(0, OUTCOME)
        games, outcomes = zip(*finished, strict=True)
        return np.concatenate(games), np.frombuffer(b"".join(outcomes), OUTCOME)  # far quicker than joining records

    def _finish(self, games: np.ndarray, outcomes: np.ndarray) -> None:
        if self._cut_at is not None:
            is_whole = outcomes["length"] < self._cut_at[games]
            self._cut_at[games] = np.inf
            if np.isinf(self._cut_at).all():
                self._cut_at = None
            games, outcomes = games[is_whole], outcomes[is_whole]
        self.outcome_counts[games] += 1
        self._finished.append((games, outcomes))

    def _whole_ends(self, steps: Steps) -> np.ndarray:
        """Which of these steps, which the scorer has yet to count, end an episode that was not cut off."""
        if self._cut_at is None:
            return steps.ended
        games = steps.envs // self.envs.env.team_size
        return steps.ended & (self.scorer.lengths[games] + 1 < self._cut_at[games])

    def _play(self, rows: np.ndarray, exploration: Exploration | None) -> Steps:
        envs = self.envs
        begun = envs.restart(rows)
        if begun or len(self._unrecorded):
            has_finished = self._begin(begun or Begun(envs.all[:0], envs.games[:0]))
            if has_finished and self._whole_games:  # the caller may want no other game
                none = envs.all[:0]
                return Steps(none, none, {}, none, none, none)
        rows = envs.choosing(rows)
        acting = envs.acting(rows)
        if self._masks:
            envs.call("in step", check_masks, self._masks, self.obs, acting, envs.env.team_size > 1)
        actions, extra = self._act(rows, exploration)
        steps = envs.step(actions, rows, acting, extra)
        if self._masks and np.count_nonzero(steps.ended):
            steps = with_dead_ends(self._masks, steps)

        self._observe()
        spoiled = self.guard.spoiled(steps)
        success = None
        if self._info or not self._read_keys.isdisjoint(envs.info):
            steps, success = envs.call("in step", self._read_info, steps)
        self.scorer.add(None if steps.envs is envs.all else steps.envs, steps.reward, success)
        if envs.idle_rewards:
            self._pay(envs.idle_rewards)
        if self._adder and (len(spoiled) or len(self._unrecorded)):
            return self._without(steps, spoiled)
        return steps

    def _pay(self, idle: IdleRewards) -> None:
        self.scorer.add_to_returns(idle.by_game)
        if self._adder:
            self._adder.pay_late(idle.late, idle.may_get_more)

    def _observe(self) -> None:
        self.obs = self.guard.observed(self.envs.obs)

    def _act(self, rows: np.ndarray, exploration: Exploration | None) -> tuple[np.ndarray, Mapping[str, np.ndarray]]:
        is_all = rows is self.envs.all
        obs = self.obs if is_all else {path: leaf.take(rows, 0) for path, leaf in self.obs.items()}
        state = self._state if is_all else self._state[rows]
        given = self.envs.env.as_given(obs, self._device) if self._takes_tensors else obs
        decision = self._actor.step(given, state, self._explore, exploration(obs, rows) if exploration else None)
        if is_all:
            self._state = decision.state
        else:
            self._state[rows] = decision.state
        return decision.action, decision.extra

    def _read_info(self, steps: Steps) -> tuple[Steps, np.ndarray | None]:
        """Return the steps with the entries that are stored, and what they say of success."""
        info: Mapping[str, Any] = self.envs.info
        rows = steps.envs
        count = len(self.envs.all)
        success = success_of(info, rows, count)
        if self._info:
            stored = {name: stored_entry(info, name, rows, count, *form) for name, form in self._info.items()}
            steps = steps._replace(info=stored)
        for name in self._track:
            given = given_by(info, name, count)[rows]
            if given.any():
                self.tracked.add(name, numbers(info, name, rows[given]), self._whole_ends(steps)[given])
        return steps, success

    def _begin(self, begun: Begun) -> bool:
        """Returns whether the resets have shown any game to be over."""
        if len(begun.rows) < len(self.envs.all) and self.envs.env.team_size == 1:  # a game also resets absent agents
            self.obs = self.guard.restarted(self.envs.obs, begun.rows)
        else:
            self._observe()
        finished = self.scorer.restart(begun.games)
        if finished:
            self._finish(*finished)
        rows = begun.rows
        if self._adder and (len(self.guard.absurd) or len(self._unrecorded)):
            rows = self._sound_starts(rows)
        if self._state.size:
            self._state[rows] = 0
        if self._adder and len(rows):
            self._store(self._adder.begin, rows, self.obs)
        return bool(finished)

    def _without(self, steps: Steps, spoiled: np.ndarray) -> Steps:
        """Cut the episodes of the `spoiled` rows before that step, and return the other rows' steps.

        Such an env is reset. One that cannot be reset alone is recorded again from its next sound observation.
        """
        assert self._adder
        dropped = np.isin(steps.envs, np.union1d(spoiled, self._unrecorded))
        self.set_aside += int(np.count_nonzero(dropped))
        self._adder.cut(steps.envs[dropped])
        going_on = steps.envs[dropped & ~steps.ended]
        if self.envs.env.steps_together:
            self._unrecorded = np.union1d(np.setdiff1d(self._unrecorded, steps.envs), going_on)
        else:
            self.envs.abandon(going_on)
        return steps.part(~dropped)

    def _without_time_outs(self, steps: Steps) -> Steps:
        """Cut the episodes that timed out before that step, as nothing is known to bootstrap it from."""
        assert self._adder
        timed_out = steps.ended & ~steps.terminated
        self._adder.cut(steps.envs[timed_out])
        return steps.part(~timed_out)

    def _sound_starts(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` and the unrecorded rows where an episode can begin. It resets others if it can."""
        rows = np.union1d(rows, self._unrecorded)
        absurd = np.intersect1d(rows, self.guard.absurd)
        if self.envs.env.steps_together:
            self._unrecorded = absurd
            return np.setdiff1d(rows, absurd)
        while len(absurd):
            self.set_aside += len(absurd)
            self.guard.count(1.0)
            self.envs.abandon(absurd)
            self.envs.restart(absurd)
            self._observe()
            absurd = np.intersect1d(absurd, self.guard.absurd)
        return rows

    def _store(self, method: Callable[..., None], *args: Any) -> None:
        try:
            method(*args)
        except BadValue as error:  # which fits its space, but not `replay.storage`
            raise RunError(f"{self.envs.name} returned a value that cannot be stored: {error}") from None
