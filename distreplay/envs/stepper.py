"""Resetting and stepping a vector env in one way, whatever its autoreset mode. Only true transitions come out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from distreplay.core.steps import IdleRewards, Leaves, Steps
from distreplay.core.values import saturating
from distreplay.envs.attributes import Attributes
from distreplay.envs.failures import env_error
from distreplay.envs.games.watchers import Reader
from distreplay.envs.randomness import env_seed
from distreplay.envs.schedule import Ramp
from distreplay.envs.vector.base import CheckedVectorEnv, EnvFailed

T = TypeVar("T")
NEVER = np.iinfo(np.int64).max
BeforeReset = Callable[[int], None]  # called with each seed, before the reset that uses it


class Begun(NamedTuple):
    rows: np.ndarray  # whose episodes have begun
    games: np.ndarray


class Stepper:
    """Call `reset`, and then `step` and `restart` in turn.

    `all` are the rows that act, and `games` what is scored: here, the same. `obs` has each row's newest observation,
    and `info` is that of the last call, in the form of a vector env's.
    """

    idle_rewards: IdleRewards | None = None  # of the last step, for teams

    def __init__(self, env: CheckedVectorEnv, env_id: str, where: str) -> None:
        self.env = env
        self.name = f"{env_id} ({where})"
        self.all = np.arange(env.num_envs)
        self.games = np.arange(env.num_envs // env.team_size)
        self.obs: Leaves = {}
        self.info: Mapping[str, Any] = {}
        self.user: object = None  # the loop that reset it last, where two take turns
        self.closers = ExitStack()  # what is to be let go once the env is closed
        self._id = env_id
        self._where = where
        self._none = self.all[:0]
        self._lengths = np.zeros(env.num_envs, np.int64)  # of each row's episode so far
        self._resets_next_step = env.resets_next_step
        self._ended = self._none  # the rows that need a reset
        self._restarted = self._none  # those that the env has reset by itself, in the last step
        self._cut_at: np.ndarray | None = None  # the lengths at which the rows' present episodes are truncated

    def reset(self, seeds: Sequence[int], before: BeforeReset = lambda seed: None) -> Begun:
        """Begin an episode in one env for each seed. Envs that step together all begin, from the first seed."""
        seeds = [env_seed(seed) for seed in seeds]
        self._lengths[:] = 0
        self._cut_at = None
        self._ended = self._none
        self._restarted = self._none
        if self.env.steps_together:
            before(seeds[0])
            self.obs, self.info = self.call("in reset", lambda: self.env.reset(seed=seeds[0]))
            return Begun(self.all, self.all)
        for row, seed in enumerate(seeds):
            before(seed)
            self._reset_some(self.all[row : row + 1], seeds)
        return Begun(self.all[: len(seeds)], self.all[: len(seeds)])

    def hand_to(self, user: object, whole_games: bool) -> None:
        """Note whose episodes begin with the next `reset`, and whether that one plays games out past a lost life."""
        self.user = user
        if isinstance(self.env.tallies, Reader):
            self.env.tallies.set_whole_games(whole_games)

    def choosing(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that need a new action. The others are inside a repeat."""
        return rows

    def acting(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` whose next action counts. The others only reset, or are out of play."""
        if not self._resets_next_step or not len(self._ended):
            return rows
        acts = np.ones(len(rows), bool)
        acts[self._ended] = False
        return acts.nonzero()[0]

    def step(self, actions: np.ndarray, rows: np.ndarray, acting: np.ndarray, extra: Mapping[str, np.ndarray]) -> Steps:
        """Step `rows`, which is `all` if they step together. The result has only those that are `acting`.

        `extra` is what the actor gave beside its `actions`.
        """
        if acting is self.all:
            self._lengths = self._lengths + 1  # `+=` takes twice as long on an array of one
        else:
            self._lengths[acting] += 1
        self.obs, reward, terminated, truncated, self.info = self.call("in step", self._step, actions, rows, acting)
        ended = terminated | truncated
        if self._cut_at is not None:
            ended |= self._lengths >= self._cut_at
        if acting is self.all:
            steps = Steps(acting, actions, self.obs, reward, terminated, ended, {}, extra)
        else:
            steps = Steps(
                envs=acting,
                action=actions if acting is rows else actions.take(acting, 0),
                next_obs={path: leaf.take(acting, 0) for path, leaf in self.obs.items()},
                reward=reward[acting],
                terminated=terminated[acting],
                ended=ended[acting],
                extra=extra if acting is rows else {name: values[acting] for name, values in extra.items()},
            )
        if self._resets_next_step:
            self._restarted = self.env.restarted
            self._note_ends(ended.nonzero()[0])
        else:
            self._note_ends(acting[steps.ended])
        return steps

    def finished(self, steps: Steps) -> np.ndarray:
        """Return the games that have ended with these steps."""
        return steps.envs[steps.ended]

    def abandon(self, rows: np.ndarray) -> None:
        """Have `restart` reset `rows`, though their episodes have not ended. They must not step together."""
        self._ended = np.union1d(self._ended, rows)

    def truncate_after(self, lengths: np.ndarray) -> None:
        """End each row's present episode at that length, unless it ends sooner. Each must be able to reset alone."""
        self._cut_at = lengths.astype(np.int64)

    def restart(self, rows: np.ndarray) -> Begun | None:
        """Reset those of `rows` whose episodes have ended, unless the env has. Returns any that begin anew."""
        begun = self._restarted if self._resets_next_step else self._ended
        if rows is not self.all and len(begun):
            begun = np.intersect1d(begun, rows)
        if not len(begun):
            return None
        self._lengths[begun] = 0
        if self._cut_at is not None:
            self._cut_at[begun] = NEVER
            if self._cut_at.min() == NEVER:
                self._cut_at = None
        if self._resets_next_step:
            self._restarted = self._none
        else:
            self._ended = self._none if rows is self.all else np.setdiff1d(self._ended, begun)
            self._reset_some(begun)
        return Begun(begun, begun)

    @cached_property
    def attributes(self) -> Attributes:
        return Attributes.of(self.env, self._id)

    def set_attributes(self, ramps: Mapping[str, Ramp], step: int = 0, section: str = "env") -> None:
        """As `Attributes.set`. `section` is that of the config which names them."""
        self.call("while its attributes were set", self.attributes.set, ramps, step, section)

    def call(self, when: str, function: Callable[..., T], *args: Any) -> T:
        """Call `function`. A bad value, or any error but an InputError, becomes a RunError naming the env and step."""
        before = saturating.set(True)
        try:
            return function(*args)
        except EnvFailed as failed:
            name = f"{self._id} ({self._where}, env {failed.index})"
            raise env_error(name, when, int(self._lengths[failed.index]), failed.__cause__ or failed) from None
        except Exception as error:
            raise env_error(self.name, when, None, error) from None
        finally:
            saturating.reset(before)

    def close(self) -> None:
        with self.closers:
            self.env.close()

    def _step(self, actions: np.ndarray, rows: np.ndarray, acting: np.ndarray) -> Any:
        return self.env.step(actions, None if rows is self.all else rows)

    def _note_ends(self, ended: np.ndarray) -> None:
        if self._resets_next_step:
            self._ended = ended
            self._resets_next_step = not len(ended) or self.env.resets_next_step  # an end may show that it does not
        elif not len(self._ended):
            self._ended = ended
        else:  # some that were left out of this step still wait for their reset
            self._ended = np.union1d(self._ended, ended)

    def _reset_some(self, rows: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        reset_mask = np.zeros(len(self.all), bool)
        reset_mask[rows] = True
        options = {"reset_mask": reset_mask}
        self.obs, self.info = self.call("in reset", lambda: self.env.reset(seed=seeds, options=options))


class RepeatStepper(Stepper):
    """Steps a vector env whose envs are each at their own point of `env.action_repeat`.

    Only the rows that are `choosing` get new actions. A step comes out when its repeat is over, which may be some
    calls later, with the action and the extras that began it.
    """

    def reset(self, seeds: Sequence[int], before: BeforeReset = lambda seed: None) -> Begun:
        self._choosing = self.all
        return super().reset(seeds, before)

    def choosing(self, rows: np.ndarray) -> np.ndarray:
        return self._choosing

    def acting(self, rows: np.ndarray) -> np.ndarray:
        return np.setdiff1d(rows, self._ended, assume_unique=True) if len(self._ended) else rows

    def step(self, actions: np.ndarray, rows: np.ndarray, acting: np.ndarray, extra: Mapping[str, np.ndarray]) -> Steps:
        self._lengths[acting] += 1
        self._hold(actions, rows, extra)
        self.obs, reward, terminated, truncated, self.info = self.call("in step", self.env.step, self._actions)
        ended = terminated | truncated
        if self._cut_at is not None:
            ended |= self._lengths >= self._cut_at
        every = Steps(self.all, self._actions, self.obs, reward, terminated, ended, {}, self._extra)
        steps = every.part(self.env.moved)
        self._restarted = self.env.restarted
        self._ended = steps.envs[steps.ended]
        self._resets_next_step = self.env.resets_next_step
        free = np.sort(np.concatenate((steps.envs, self._restarted)))
        self._choosing = self.all if len(free) == len(self.all) else free
        return steps

    def _hold(self, actions: np.ndarray, rows: np.ndarray, extra: Mapping[str, np.ndarray]) -> None:
        if rows is self.all:
            self._actions = actions.copy()
            self._extra = {name: values.copy() for name, values in extra.items()}
            return
        self._actions[rows] = actions
        for name, values in extra.items():
            self._extra[name][rows] = values
