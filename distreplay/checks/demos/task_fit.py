"""All that stands between a dataset's episodes and a run's buffer."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from distreplay.checks.demos.goals import GoalSteps
from distreplay.checks.demos.recording import other_task
from distreplay.checks.demos.rewards import RewardFit
from distreplay.checks.demos.spaces import OutOfBounds, SpaceFit
from distreplay.checks.preflight import Setup
from distreplay.core.errors import InputError
from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue, as_flag, as_shape
from distreplay.datasets.dataset import part_of
from distreplay.datasets.demos import USE_MAP, Demonstrations
from distreplay.datasets.recording import Recording
from distreplay.replay.episode import Episode
from distreplay.replay.spec import Spec
from distreplay.rewards.plan import ENV_REWARD


class TaskFit:
    """Yields demonstrations in the env's spaces and with its rewards, one episode at a time.

    The run adds the leaves in `added` itself, and replaces the dataset's own of those in `replaced`. Without a
    `setup`, only the spaces are fitted.
    """

    def __init__(
        self, demos: Demonstrations, spec: Spec, setup: Setup | None, added: Collection[str], replaced: Collection[str]
    ) -> None:
        settings = demos.settings
        dataset = demos.dataset
        self._demos = demos
        dropped = spec.obs.leaves.keys() - spec.stored.leaves.keys()
        whole = self._whole_obs = spec.obs.without(spec.obs.non_arrays)
        self._dropped_spaces = [whole.without(whole.leaves.keys() - {path}) for path in dropped & whole.leaves.keys()]
        self._obs_space = spec.stored.without(added)
        self._action_space = spec.action
        self.spaces = replace(dataset, obs=self._obs_space, action=spec.action)  # of what it yields
        ours = setup and Recording.of(setup.config, setup.config.outside_only)

        # An env may leave its own bounds, so what it gave under these very settings is not held to them.
        is_own = ours and dataset.recording == ours and not settings.map
        their_obs = dataset.obs.without([*dropped, *replaced, *(dataset.obs.non_arrays if settings.map else ())])
        self._obs = SpaceFit(their_obs, self._obs_space, settings.obs, bool(settings.map), may_stray=bool(is_own))
        self._action = SpaceFit(dataset.action, spec.action, settings.actions, bool(settings.map))
        for what, fit, theirs, space in (
            ("observations", self._obs, their_obs, self._obs_space),
            ("actions", self._action, dataset.action, spec.action),
        ):
            if fit.other_form():
                raise InputError(
                    f"demos.path: the {what} of {settings.path} are {theirs}, but the env's are {space}. {USE_MAP}"
                )
        self._check_declared_bounds()

        self._rewards = None
        if setup and ours:
            if not settings.same_task and (cause := other_task(dataset, ours, setup)):
                raise InputError(f"demos.path: {settings.path} {cause}")
            if settings.reward != "dataset":
                self._rewards = RewardFit(settings.reward, dataset.recording, ours, setup, self._obs_space)

    def __iter__(self) -> Iterator[tuple[int, Episode]]:
        """Yield each episode after its number in the dataset."""
        for number, episode in self._demos.numbered():
            try:
                fitted = self._fitted(episode)
            except InputError as error:
                raise self._demos.refusal(number, error) from None
            yield number, fitted

    def _check_declared_bounds(self) -> None:
        """Refuse bounds that are not the env's. A step that shows the difference is named, if there is one."""
        cause = self._action.other_bounds() or self._obs.other_bounds()
        if cause is None:
            return
        for number, episode in self._demos.numbered():
            try:
                self._converted(episode)
            except OutOfBounds as error:
                raise self._demos.refusal(number, error) from None
            except BadValue:
                break
        path = self._demos.settings.path
        raise InputError(f"demos.path: every step of every episode of {path} may be in other units. {cause}")

    def _fitted(self, episode: Episode) -> Episode:
        obs, action = self._converted(episode)
        obs |= self._dropped_leaves(episode)
        space = self._whole_obs.without(self._whole_obs.leaves.keys() - obs.keys())
        episode = replace(episode, obs=space.nest(obs), action=self._action_space.nest(action))
        if self._rewards is None:
            return episode

        extra = dict(episode.extra)
        stored = extra.pop(ENV_REWARD, episode.reward)  # a run with a learned reward keeps the env's beside it
        reward, terminated = self._rewards(
            GoalSteps(obs, action, episode.info, episode.start),
            as_shape("reward", stored, (), (len(episode),)).astype(np.float64),
            as_flag("terminated", episode.terminated),
        )
        episode = replace(episode, extra=extra)
        if len(reward) < len(episode):
            episode = part_of(episode, 0, len(reward))
        return replace(episode, reward=reward, terminated=terminated)

    def _converted(self, episode: Episode) -> tuple[Leaves, Leaves]:
        action = self._action.convert(episode.action, len(episode), episode.start)
        return self._obs.convert(self._nested(episode.obs), len(episode) + 1, episode.start), action

    def _dropped_leaves(self, episode: Episode) -> Leaves:
        """Those that the episode has. They are not stored, but a reward may read them."""
        found: Leaves = {}
        for space in self._dropped_spaces:
            with suppress(BadValue):
                found |= space.flatten(self._nested(episode.obs))
        return found

    def _nested(self, obs: Any) -> Any:
        """Where the run's additions have made a Dict of a plain observation or a Tuple, do the same."""
        if isinstance(obs, Mapping) or self._obs_space.tree["kind"] != "dict":
            return obs
        return {str(index): part for index, part in enumerate(obs)} if isinstance(obs, tuple) else {"obs": obs}
