"""Stepping a vector env: it passes on only true transitions, tracks the scores, and names the env in errors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distreplay.collecting.env_runner import env_error
from distreplay.collecting.reading_guard import ReadingGuard
from distreplay.core.actions import ActionParts
from distreplay.core.scorer import OUTCOME
from distreplay.core.spaces import Space
from distreplay.core.steps import Steps
from distreplay.core.tracked import Tracked
from distreplay.core.values import BadValue, saturating
from distreplay.envs.action_mask import WAY_OUT
from distreplay.envs.build import EnvFactory
from distreplay.envs.vector.base import EnvFailed, Leaves
from distreplay.envs.vector.info import column, given_by, numbers
from distreplay.replay.spec import Column

SUCCESS_KEYS = ("is_success", "success")  # where an env gives both, only the first is read


class VectorRunner:
    """Call `reset`, and then `step` and `restart` in turn. `obs` holds each env's newest observation.

    Each step must give the entries of `info`, with those shapes and dtypes. `rendered` and `threads` are as in
    `EnvFactory.vector`. `tracked` sums the entries in `track`.
    `all` are the rows that act, and `games` those that are scored: here, the same.

    An absurd reading in the leaves of `watched` never shows in `obs`, which keeps that env's last sound observation,
    and an absurd reward counts as 0. `spoiled` are the envs that gave either in the last step.
    """

    def __init__(
        self,
        factory: EnvFactory,
        where: str,
        count: int,
        rendered: int = 0,
        info: Mapping[str, Column] | None = None,
        threads: int = 1,
        action: Space | None = None,
        track: Sequence[str] = (),
        watched: Space | None = None,
    ) -> None:
        self._id, self._where, self._info = factory.spec.id, where, info or {}
        self._any_success = factory.settings.success == "any"
        self.name, self.games, self.length = f"{self._id} ({where})", np.arange(count), np.zeros(count, np.int64)
        self._masked = ActionParts(action) if action and action.mask else None
        self.env = self.call(
            "while it was built", factory.vector, count, rendered, {*SUCCESS_KEYS, *self._info, *track}, threads
        )
        rows = self.env.num_envs
        self.all, self.team_size = np.arange(rows), rows // count
        self.length, self._score, self._success = np.zeros(rows, np.int64), np.zeros(rows), np.full(rows, np.nan)
        self._ended = self._restarted = self.all[:0]  # by the last step
        self._next_step = self.env.resets_next_step
        self._has_success = False  # whether any step has reported it
        self._track, self.tracked = track, Tracked()
        self.obs: Leaves = {}
        self.guard = ReadingGuard(watched or self.env.space, rows, self.name, factory.settings.frame_stack)
        self.spoiled = self.all[:0]

    def reset(self, seeds: Sequence[int], before: Callable[[int], None] = lambda seed: None) -> np.ndarray:
        """Begin an episode in one env for each seed. Envs that step together all begin, from the first seed.

        `before` is called with each seed, before the reset that uses it. Returns the rows that have begun.
        """
        self._clear(self.all)
        self._ended = self._restarted = self.all[:0]
        if self.env.steps_together:
            before(seeds[0])
            self.obs = self.guard.observed(self.call("in reset", lambda: self.env.reset(seed=seeds[0]))[0])
            return self.all
        for i, seed in enumerate(seeds):
            before(seed)
            self._reset_some(self.all[i : i + 1], seeds)
        return self.all[: len(seeds)]

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Steps:
        """Step `envs`, which is `all` if they step together. The result leaves out those that only reset."""
        steps = self.call("in step", self._step, actions, envs)
        if len(steps.envs):
            self.guard.count(len(self.spoiled) / len(steps.envs))
        return steps

    def abandon(self, envs: np.ndarray) -> None:
        """Have the next `restart` reset `envs`, though their episodes have not ended. They must not step together."""
        self._ended = np.union1d(self._ended, envs)

    def restart(self) -> np.ndarray:
        """Reset the envs whose episodes have ended, unless they do that themselves. Returns those that begin anew."""
        envs = self._restarted if self._next_step else self._ended
        if len(envs):
            self._clear(envs)
            if not self._next_step:
                self._ended = self.all[:0]
                self._reset_some(envs)
        return envs

    def finished(self, steps: Steps) -> np.ndarray:
        """Return the games that have ended with these steps."""
        return steps.envs[steps.ended]

    def outcomes(self, games: np.ndarray) -> np.ndarray:
        """Return how some games have gone so far. Call it before `restart`."""
        found = np.empty(len(games), OUTCOME)
        found["score"], found["length"], found["success"] = self._score[games], self.length[games], self._success[games]
        return found

    @property
    def game_lengths(self) -> np.ndarray:
        return self.length

    def call(self, when: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`. A bad value, or any error but an InputError, becomes a RunError naming the env and step."""
        before = saturating.set(True)
        try:
            return function(*args)
        except EnvFailed as failed:
            name, step = f"{self._id} ({self._where}, env {failed.index})", int(self.length[failed.index])
            raise env_error(name, when, step, failed.__cause__ or failed) from None
        except Exception as error:
            raise env_error(self.name, when, None, error) from None
        finally:
            saturating.reset(before)

    def _step(self, actions: np.ndarray, envs: np.ndarray) -> Steps:
        some = None if envs is self.all else envs
        if self._next_step:
            self._restarted = self._ended
            if len(self._restarted):
                stepped = np.ones(len(envs), bool)
                stepped[self._restarted] = False
                envs = stepped.nonzero()[0]
        if self._masked:
            _check_masks(self._masked, self.obs, envs)
        at = slice(None) if envs is self.all else envs
        self.length[at] += 1
        obs, reward, terminated, truncated, info = self.env.step(actions, some)
        self.obs = self.guard.observed(obs)
        self.spoiled = self.guard.spoiled(envs, reward)
        ended = terminated | truncated
        if envs is self.all:
            steps = Steps(envs, actions, self.obs, reward, terminated, ended, {})
        else:
            obs = {path: rows.take(envs, 0) for path, rows in self.obs.items()}
            actions = actions.take(envs, 0) if some is None else actions
            steps = Steps(envs, actions, obs, reward[envs], terminated[envs], ended[envs], {})
        self._ended = envs[steps.ended]
        self._score[at] += steps.reward
        if info or self._info or self._has_success:
            self._note_success(info, envs)
            steps.info.update({name: self._stored(info, name, envs) for name in self._info})
            for name in self._track:
                given = given_by(info, name, len(self.all))[envs]
                if given.any():
                    self.tracked.add(name, numbers(info, name, envs[given]), steps.ended[given])
        return steps

    def _note_success(self, info: Mapping[str, Any], envs: np.ndarray) -> None:
        """A step that does not say is a failure, once any step of its episode has said."""
        keys = [key for key in SUCCESS_KEYS if key in info]
        if not keys and not self._has_success:
            return
        self._has_success, before = True, self._success[envs]
        now, unsaid = np.where(np.isnan(before), np.nan, 0.0), np.ones(len(envs), bool)
        for key in keys:
            given = given_by(info, key, len(self.all))[envs] & unsaid
            now[given] = column(info, key, envs[given], (), np.float64) != 0
            unsaid &= ~given
            if not unsaid.any():
                break
        self._success[envs] = np.fmax(now, before) if self._any_success else now

    def _stored(self, info: Mapping[str, Any], name: str, envs: np.ndarray) -> np.ndarray:
        if not (given := given_by(info, name, len(self.all))[envs]).all():
            missing = BadValue(f"The buffer stores info[{name!r}], but this step has no value for it.")
            raise EnvFailed(int(envs[given.argmin()])) from missing
        shape, dtype = self._info[name]
        return column(info, name, envs, shape, dtype) if len(envs) else np.empty((0, *shape), dtype)

    def _reset_some(self, envs: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        mask = np.zeros(len(self.all), bool)
        mask[envs] = True
        obs = self.call("in reset", lambda: self.env.reset(seed=seeds, options={"reset_mask": mask}))[0]
        self.obs = self.guard.observed(obs)

    def _clear(self, envs: np.ndarray) -> None:
        self.length[envs], self._score[envs], self._success[envs] = 0, 0, np.nan


def _check_masks(parts: ActionParts, obs: Leaves, envs: np.ndarray) -> None:
    flags = parts.flags(obs)[envs]
    for bad, why in (
        (((flags != 0) & (flags != 1)).any(1), "must be 1 for a legal action and 0 for any other"),
        (parts.stuck(flags != 0), "allows no action, yet the episode goes on. End it, or allow one"),
    ):
        if bad.any():
            raise EnvFailed(int(envs[bad.argmax()])) from BadValue(f"its action mask {why}. {WAY_OUT}")
