"""Recording a policy's episodes, for a dataset or for videos."""

import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

import gymnasium
import numpy as np

from distreplay.acting.function_actor import FunctionActor, NoisyActor
from distreplay.collecting.env_loop import EnvLoop
from distreplay.core.actions import ActionParts
from distreplay.core.actor import Actor
from distreplay.core.scorer import Outcome
from distreplay.envs.action_mask import DEFAULT_KEY, MaskFromInfo
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription, gives_masks, may_have_masks, refuse_unnamed_masks
from distreplay.envs.opening import open_envs
from distreplay.envs.vector.info import of_env
from distreplay.recording.episode_adder import EpisodeAdder
from distreplay.replay.episode import Episode

log = logging.getLogger(__name__)


class Collector:
    """Plays one game at a time. `shown` is the space of the observations that a function gets, and that episodes keep.

    With `find_masks`, masks are followed where `env.action_mask` is unset. Those in the info stay out of `shown`.
    The leaves in `dropped` may hold any reading, as in a run that drops them.
    """

    def __init__(
        self, factory: EnvFactory, *, film: bool = False, dropped: Collection[str] = (), find_masks: bool = True
    ) -> None:
        self._film = film
        factory = factory.for_whole_games()
        self.envs = open_envs(factory, "collect", 1, rendered=int(film), info=None)
        self.description = EnvDescription.of(factory, self.envs)
        self.shown = self.description.obs
        self._kept = self.shown.without(self.shown.non_arrays)
        self._watched = self._kept.without(dropped)
        self._shown_space = self.envs.env.single_observation_space
        if find_masks and may_have_masks(factory, self.description.action) and gives_masks(self.envs):
            self.envs.close()
            refuse_unnamed_masks(factory)
            factory = factory.with_options(action_mask=DEFAULT_KEY)
            self.envs = open_envs(factory, "collect", 1, rendered=int(film), info=None)
            self.description = EnvDescription.of(factory, self.envs)
        self._parts = ActionParts(self.description.action)

    def shown_env(self) -> gymnasium.Env:
        """Return the env for the maker of a function. Its observation space is that of what the function gets."""
        env = self.envs.env.first
        if isinstance(env, MaskFromInfo) and env.observation_space != self._shown_space:
            env = env.env
        if env.observation_space != self._shown_space:  # the `env` options of a vector env or a team lie outside it
            env = gymnasium.Wrapper(env)
            env.observation_space = self._shown_space
        return env

    def actor_of(self, function: Callable[[Any], Any], legalize: np.random.Generator | None = None) -> Actor:
        """Make an actor of a function from one observation, as the env gives it, to an action."""
        return FunctionActor(function, self._parts, self._observation, self._acting, legalize)

    def play(
        self,
        actor: Actor,
        games: int,
        seed: int,
        noise: float,
        max_steps: int,
        on_step: Callable[[int], None] = lambda length: None,
    ) -> Iterator[tuple[list[Episode], Outcome]]:
        """Yield each game's episodes and its outcome. A team has an episode for each agent, and a game may have one
        for each life. Lives that training would never reach count only in the outcome.

        `noise` is as in `NoisyActor`. A game is cut off at an absurd reading, and that step is left out.
        """
        envs = self.envs
        rng = np.random.default_rng(seed)
        render = envs.env.first.render if self._film else None
        adder = EpisodeAdder(self._kept, self.description.action, len(envs.all), self._info_of, render)
        if noise:
            actor = NoisyActor(actor, self._parts, noise, rng)
        loop = EnvLoop(
            description=self.description, envs=envs, actor=actor, explore=False, adder=adder, watched=self._watched
        )
        self._loop = loop
        envs.env.first.action_space.seed(seed)
        for _ in range(games):
            loop.reset([int(rng.integers(2**32))])
            yield self._play_game(adder, max_steps, on_step)
        if loop.set_aside:
            log.warning("%s %d steps are left out.", loop.guard.last, loop.set_aside)

    def close(self) -> None:
        self.envs.close()

    def _play_game(
        self, adder: EpisodeAdder, max_steps: int, on_step: Callable[[int], None]
    ) -> tuple[list[Episode], Outcome]:
        loop = self._loop
        set_aside = loop.set_aside
        episodes: list[Episode] = []
        is_over = False
        while not is_over:
            steps = loop.step()
            length = int(loop.scorer.lengths[0])
            on_step(length)
            outcomes = loop.take_finished()[1]
            is_over = len(outcomes) > 0 or length >= max_steps or loop.set_aside > set_aside
            if is_over:
                loop.cut()
            if is_over or steps.ended.any():
                ended = adder.take()
                episodes += [] if loop.scorer.plays_on[0] else ended
        return episodes, Outcome.of(outcomes[0] if len(outcomes) else loop.scorer.outcomes(self.envs.games)[0])

    def _acting(self) -> np.ndarray:
        return self.envs.acting(self.envs.all)

    def _observation(self, leaves: dict[str, Any], row: int) -> Any:
        others = dict.fromkeys(self.shown.non_arrays) | self.envs.env.non_arrays(row)
        return self.shown.nest(others | leaves)

    def _info_of(self, row: int) -> dict[str, Any]:
        """A row's info. A mask in it has one flag for each choice, also at a termination, where it may be missing."""
        info = of_env(self.envs.info, row)
        action_mask = self.description.action.action_mask
        if action_mask and action_mask.from_info:
            info[action_mask.key] = self._loop.obs[action_mask.key][row]
        return info
